"""The default budget and batch size for a device."""

import math
from dataclasses import replace

import torch

from dcclnet_core.config.recipe import Recipe, get_default_minutes
from dcclnet_core.runtime.device import Runtime

# Speeds are relative to a CPU in float32.
_GPU_SPEED = 16
_BFLOAT16_CPU_SPEED = 2
_STEPS_PER_CPU_MINUTE = 900
_REFERENCE_CPU_MINUTES = 3  # the budget at which the batch has its base size
_MIN_BATCH_FACTOR = 0.6
_MAX_BATCH_FACTOR = 3.0
_MIN_PATCH_COUNT = 2  # batch norm over one patch would differ from inference


def resolve_budget(recipe: Recipe, runtime: Runtime) -> Recipe:
    """Return `recipe` with the default minutes for `runtime` if it sets no budget."""
    if recipe.steps or recipe.minutes:
        return recipe
    return replace(recipe, minutes=get_default_minutes(runtime.device.type))


def resolve_batch_size(recipe: Recipe, runtime: Runtime) -> Recipe:
    """Return `recipe` with `labeled_batch` derived for `runtime` if it is unset.

    The batch grows with the square root of the compute, which divides it evenly between more steps and larger ones.
    """
    if recipe.labeled_batch:
        return recipe
    if recipe.minutes:
        factor = math.sqrt(_estimate_cpu_minutes(recipe, runtime) / _REFERENCE_CPU_MINUTES)
        factor = min(max(factor, _MIN_BATCH_FACTOR), _MAX_BATCH_FACTOR)
    else:
        factor = 1 if runtime.device.type == "cpu" else _MAX_BATCH_FACTOR
    return replace(recipe, labeled_batch=max(round(recipe.labeled_patch_count * factor), _MIN_PATCH_COUNT))


def estimate_step_count(recipe: Recipe, runtime: Runtime) -> float:
    """Estimate the number of steps that the budget of `recipe` allows on `runtime`, at the base batch size."""
    return _estimate_cpu_minutes(recipe, runtime) * _STEPS_PER_CPU_MINUTE


def _estimate_cpu_minutes(recipe: Recipe, runtime: Runtime) -> float:
    """Convert the budget to minutes of a CPU in float32. Nothing is timed, so the plan is reproducible."""
    if not recipe.minutes:
        return (recipe.steps or 0) / _STEPS_PER_CPU_MINUTE
    if runtime.device.type != "cpu":
        return recipe.minutes * _GPU_SPEED
    return recipe.minutes * (_BFLOAT16_CPU_SPEED if runtime.dtype is torch.bfloat16 else 1)
