"""Warm start: initializing a run from an earlier model with `--from`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from dcclnet_core.errors import InputError
from dcclnet_core.inference.model_file import Model
from dcclnet_core.networks.architecture import Architecture
from dcclnet_core.networks.unet import UNet
from dcclnet_core.preprocessing.pipeline import PreprocessingConfig
from dcclnet_core.schemas.error_hints import ErrorHint
from dcclnet_core.schemas.label_classes import LabelClass, get_class_indices

_MIN_SPACING_RATIO = 0.7  # a derived spacing at or below this fraction of the parent's replaces it


def get_warm_start_preprocessing(derived: PreprocessingConfig, parent: PreprocessingConfig) -> PreprocessingConfig:
    """Adopt the parent model's preprocessing, so that the network's input distribution does not change.

    Args:
        derived: The preprocessing that was derived from the new dataset.
        parent: The preprocessing of the parent model.

    Returns:
        `derived` with the parent's neighbor count and anisotropy, its window for each modality that is CT in both, and
        its spacing unless the new classes need a much finer one.
    """
    uses_parent_spacing = (
        derived.has_physical_spacing == parent.has_physical_spacing
        and derived.target_spacing_mm > _MIN_SPACING_RATIO * parent.target_spacing_mm
    )
    window_pairs = zip(derived.extra_ct_windows, parent.extra_ct_windows or derived.extra_ct_windows, strict=False)
    return replace(
        derived,
        target_spacing_mm=parent.target_spacing_mm if uses_parent_spacing else derived.target_spacing_mm,
        neighbor_count=parent.neighbor_count,
        anisotropy=parent.anisotropy,
        ct_window=parent.ct_window if parent.ct_window and derived.ct_window else derived.ct_window,
        extra_ct_windows=tuple(
            parent_window if parent_window and window else window for window, parent_window in window_pairs
        ),
    )


def require_compatible_model(
    path: Path, model: Model, architecture: Architecture, preprocessing: PreprocessingConfig
) -> None:
    """Check that a model can initialize a new run. Its classes may differ.

    Args:
        path: The model's file, for the error message.
        model: The parent model.
        architecture: The architecture of the new run.
        preprocessing: The preprocessing of the new run.

    Raises:
        InputError: The number of modalities or the network differs.
    """
    if model.preprocessing.modality_count != preprocessing.modality_count:
        raise InputError(
            "warm-start-modality-mismatch",
            "{path} takes {expected_count} sequences per scan, and these scans have {actual_count}. {hint}",
            path=path,
            expected_count=model.preprocessing.modality_count,
            actual_count=preprocessing.modality_count,
            hint=ErrorHint.MATCH_WARM_START_NETWORK,
        )
    if not architecture.has_same_layout(model.architecture):
        raise InputError(
            "warm-start-architecture-mismatch",
            "{path} has another network ({parent_layout}) than this recipe ({layout}). {hint}",
            path=path,
            parent_layout=model.architecture.format_layout(),
            layout=architecture.format_layout(),
            hint=ErrorHint.MATCH_WARM_START_NETWORK,
        )


def get_warm_start_weights(model: Model, new_network: UNet, classes: Sequence[LabelClass]) -> dict[str, Tensor]:
    """Map a parent model's weights onto a new list of classes.

    Args:
        model: The parent model.
        new_network: A newly initialized network, which provides the output weights of classes that `model` lacks.
        classes: The foreground classes of `new_network`.

    Returns:
        A state dict for `new_network`, in which each class of `model` has its output weights at its new index.
    """
    weights, new_weights = model.network.state_dict(), new_network.state_dict()
    # A class that had no name in the parent model may have been named since, so it is matched by its value.
    unnamed_indices = {
        label_class.value: index for index, label_class in enumerate(model.classes, 1) if not label_class.name
    }
    parent_indices: list[int | None] = [0]
    for label_class, index in zip(classes, get_class_indices(classes, model.classes), strict=True):
        parent_indices.append(index or unnamed_indices.get(label_class.value))
    for key in ("decoder.head.weight", "decoder.head.bias"):
        parent_outputs = weights[key].chunk(len(model.classes) + 1)
        weights[key] = new_weights[key].cpu().clone()
        for outputs, parent_index in zip(weights[key].chunk(len(parent_indices)), parent_indices, strict=True):
            if parent_index is not None:
                outputs.copy_(parent_outputs[parent_index])
    return weights
