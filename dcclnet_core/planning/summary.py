"""The description of a plan for the log and the report."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dcclnet_core.config.pretrained import MOBILENET_WEIGHTS, SWIN_WEIGHTS
from dcclnet_core.networks.architecture import ArchitectureName
from dcclnet_core.planning.training_setup import TeacherKind
from dcclnet_core.preprocessing.pipeline import PreprocessingConfig
from dcclnet_core.utils.formatting import format_truncated_list

if TYPE_CHECKING:
    from dcclnet_core.planning.plan import Plan

_ARCHITECTURE_TITLES = {
    ArchitectureName.UNET: "UNet",
    ArchitectureName.MOBILENET_UNET: "lightweight UNet",
    ArchitectureName.UNET_3D: "3D UNet",
}
_WEIGHTS_TITLES = {"imagenet": "imagenet weights", "random": "random weights", "file": "a weights file"}


def format_plan_summary(plan: "Plan") -> str:
    """Describe `plan` as a headline that starts with `Plan: `, followed by one line per decision."""
    recipe = plan.recipe
    budget = f"{recipe.steps} steps" if recipe.steps else f"{recipe.minutes:g} min"
    lines = [
        f"Plan: {recipe.name} recipe for {budget}, seed {plan.seed}: {' + '.join(_describe_networks(plan))}.",
        _describe_batch(plan),
        *_describe_supervision(plan),
        *_describe_modalities(plan.preprocessing),
        *_describe_augmentation(plan),
    ]
    if recipe.intensity == "minmax":
        lines.append("Each scan is normalized by its minimum and maximum, so one outlying voxel reduces the contrast.")
    lines.extend(_describe_postprocessing(plan))
    return "\n".join(lines)


def _describe_networks(plan: "Plan") -> Iterator[str]:
    recipe = plan.recipe
    title = _ARCHITECTURE_TITLES[plan.architecture.name]
    if plan.is_warm_start:
        title += " from an earlier model"
    elif plan.uses_pretrained_encoder:
        title += f" from {_WEIGHTS_TITLES[recipe.get_weights_source(MOBILENET_WEIGHTS)]}"
    yield title
    if recipe.aux_decoders:
        yield "auxiliary decoders"
    if plan.setup.teacher_kind is not TeacherKind.NONE:
        yield "EMA teacher"
    if recipe.vit:
        yield f"Swin-UNet from {_WEIGHTS_TITLES[recipe.get_weights_source(SWIN_WEIGHTS)]}"


def _describe_batch(plan: "Plan") -> str:
    setup, preprocessing = plan.setup, plan.preprocessing
    counts = f"{setup.labeled_patch_count} labeled"
    if setup.unlabeled_patch_count:
        counts += f" and {setup.unlabeled_patch_count} unlabeled"
    if preprocessing.slice_size:
        return f"Each step takes {counts} slices, resized to {preprocessing.slice_size}x{preprocessing.slice_size}."
    size = "x".join(map(str, setup.patch_size))
    unit = "mm" if preprocessing.storage_convention.has_spacing else "voxels"
    text = f"Each step takes {counts} patches of {size} pixels, at {preprocessing.target_spacing_mm:.2g} {unit} a pixel"
    if preprocessing.anisotropy:
        text += f" and {preprocessing.anisotropy * preprocessing.target_spacing_mm:.2g} {unit} a slice"
    if preprocessing.neighbor_count:
        text += f", with {preprocessing.neighbor_count} slices on each side"
    return f"{text}."


def _describe_supervision(plan: "Plan") -> Iterator[str]:
    if plan.setup.teacher_kind is TeacherKind.PSEUDO_LABELS:
        yield (
            "After the first 30%, up to half of them come from pseudo-labels, provided that the teacher's predictions "
            "are consistent on most unlabeled scans."
        )
    if plan.setup.uses_hard_negative_mining:
        yield "Up to a quarter of the labeled patches are hard negatives: regions that the network misclassifies."
    if not plan.recipe.uses_unlabeled_data:
        yield "Training uses only the labeled scans."


def _describe_modalities(preprocessing: PreprocessingConfig) -> Iterator[str]:
    if preprocessing.modality_count > 1:
        yield f"Each scan's {preprocessing.modality_count} sequences are channels, on the grid of the first."
    if preprocessing.ct_window:
        yield f"The scans are CT. Contrast is finest around {preprocessing.ct_window[0]:.0f} HU."
    for modality_number, ct_window in enumerate(preprocessing.extra_ct_windows, 2):
        if ct_window:
            yield f"Sequence {modality_number} is CT. Contrast is finest around {ct_window[0]:.0f} HU."


def _describe_augmentation(plan: "Plan") -> Iterator[str]:
    if plan.recipe.flip_probability:
        yield "This recipe flips and rotates slices, so it cannot distinguish a left structure from a right one."
        return
    tta, transforms = plan.inference_config.tta, []
    if tta.use_flips:
        transforms.append("flipped")
    if tta.use_rotations:
        transforms.append("rotated by any angle")
    if transforms:
        yield f"Slices are {' and '.join(transforms)}, since no structure has a symmetric counterpart."


def _describe_postprocessing(plan: "Plan") -> Iterator[str]:
    names = ["all structures together", *(label_class.display_name for label_class in plan.classes)]
    volumes = plan.inference_config.postprocessing.min_component_volumes
    filtered_names = [name for name, volume in zip(names, volumes, strict=False) if volume is not None]
    if filtered_names:
        listed_names = format_truncated_list(filtered_names)
        yield f"Small components of low confidence are removed, and reported, for: {listed_names}."
