"""Reduction of a plan's batch size until a step fits in the free GPU memory."""

import gc
from dataclasses import replace

import torch

from dcclnet_core.config.recipe import Recipe
from dcclnet_core.errors import is_out_of_memory
from dcclnet_core.messages import Message
from dcclnet_core.planning.plan import Plan
from dcclnet_core.planning.training_setup import TeacherKind, TrainingSetup
from dcclnet_core.runtime.device import Runtime
from dcclnet_core.schemas.events import Event, EventCallback
from dcclnet_core.training.initial_weights import initialize_networks
from dcclnet_core.training.sampling.base import Batch
from dcclnet_core.training.sampling.device_cache import get_cache_capacity_bytes
from dcclnet_core.training.teacher.base import NullTeacher, Teacher
from dcclnet_core.training.teacher.ema_teacher import ConsistencyTeacher
from dcclnet_core.training.train_step import TrainStep

_USABLE_MEMORY_FRACTION = 0.9  # the remainder is for validation and the desktop
_REDUCTION_FACTOR = 0.75
_CUDNN_WORKSPACE_ERROR = "unable to find an engine"  # torch's message when cuDNN cannot allocate memory


def reduce_batch_size_to_fit(plan: Plan, runtime: Runtime, on_event: EventCallback) -> Plan:
    """Reduce the batch size until a trial step fits in GPU memory.

    Args:
        plan: A plan that has not been trained yet.
        runtime: The device to run the trials on.
        on_event: Receives a warning if the batch size is reduced.

    Returns:
        The plan with the reduced batch. The minimum batch is not tested: if it does not fit, training reports that.
    """
    fitted_plan = plan
    while True:
        reduced_plan = _reduce_batch_size(fitted_plan)
        is_minimum = reduced_plan.setup.batch_size == fitted_plan.setup.batch_size
        if is_minimum or fits_in_gpu_memory(fitted_plan.recipe, fitted_plan.setup, runtime):
            break
        fitted_plan = reduced_plan
    if fitted_plan is not plan:
        message = Message(
            "Warning: the GPU has too little free memory, so each step takes {batch_size} patches "
            "instead of {planned_batch_size}.",
            batch_size=fitted_plan.setup.batch_size,
            planned_batch_size=plan.setup.batch_size,
        )
        on_event(Event("warning", message))
    return fitted_plan


def _reduce_batch_size(plan: Plan) -> Plan:
    labeled_count = max(int(_REDUCTION_FACTOR * plan.setup.labeled_patch_count), 1)
    unlabeled_count = max(int(_REDUCTION_FACTOR * plan.recipe.unlabeled_batch), 1)
    return replace(plan, recipe=replace(plan.recipe, labeled_batch=labeled_count, unlabeled_batch=unlabeled_count))


def fits_in_gpu_memory(recipe: Recipe, setup: TrainingSetup, runtime: Runtime) -> bool:
    """Return whether trial steps of `recipe` and `setup` fit on `runtime`. It is always true without CUDA.

    The peak memory is compared with the free memory, because on Windows an oversized step may only run far slower.
    """
    device = runtime.device
    if device.type != "cuda":
        return True
    max_bytes = torch.cuda.memory_reserved(device) + _USABLE_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]
    torch.cuda.reset_peak_memory_stats(device)
    try:
        with torch.random.fork_rng(devices=[device]):
            run_trial_steps(recipe, setup, runtime)
        return torch.cuda.max_memory_reserved(device) <= max_bytes
    except RuntimeError as error:
        if is_out_of_memory(error) or _CUDNN_WORKSPACE_ERROR in str(error):
            return False
        raise
    finally:
        gc.collect()
        torch.cuda.empty_cache()


def run_trial_steps(recipe: Recipe, setup: TrainingSetup, runtime: Runtime) -> None:
    """Run steps of `recipe` and `setup` on `runtime` with random data, while the device cache's memory is reserved."""
    _reserved_memory = torch.empty(get_cache_capacity_bytes(runtime.device), dtype=torch.uint8, device=runtime.device)
    train_step = create_trial_step(recipe, setup, runtime)
    batch = create_random_batch(setup, runtime)
    for step in range(2):  # the first step only allocates the optimizer state
        train_step.run(batch, step, 0)


def create_trial_step(recipe: Recipe, setup: TrainingSetup, runtime: Runtime) -> TrainStep:
    """Create a `TrainStep` for `recipe` and `setup` on `runtime` that has random weights and needs no scans."""
    networks = initialize_networks(recipe, setup, 0, runtime)
    teacher: Teacher = NullTeacher()  # pseudo-labeling runs between steps, so it does not affect a trial
    if setup.teacher_kind is TeacherKind.CONSISTENCY:
        teacher = ConsistencyTeacher(networks, recipe.teacher_noise)
    return TrainStep(recipe, networks, teacher, 0, runtime)


def create_random_batch(setup: TrainingSetup, runtime: Runtime) -> Batch:
    """Create a batch with the shapes of `setup` on `runtime`. A step's time and memory do not depend on the values."""
    architecture, device = setup.architecture, runtime.device
    labeled_count = setup.labeled_patch_count
    images = torch.rand(setup.batch_size, architecture.channel_count, *setup.patch_size, device=device)
    return Batch(
        images=runtime.convert_memory_format(images),
        labels=torch.randint(architecture.class_count, (labeled_count, *setup.patch_size), device=device),
        annotated_classes=torch.ones(labeled_count, architecture.class_count, dtype=torch.bool, device=device),
    )
