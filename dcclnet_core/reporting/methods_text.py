"""Generate a methods paragraph for a publication from what a training run did."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dcclnet_core.config.pretrained import MOBILENET_WEIGHTS, SWIN_WEIGHTS
from dcclnet_core.networks.architecture import ArchitectureName
from dcclnet_core.planning.plan import Plan
from dcclnet_core.schemas.cases import Role
from dcclnet_core.schemas.scan_usage import ScanUsage
from dcclnet_core.storage.evaluation_summary import EvaluationSummary
from dcclnet_core.utils.formatting import format_count, join_with_and

_NETWORK_DESCRIPTIONS = {
    ArchitectureName.UNET: "A 2D U-Net",
    ArchitectureName.MOBILENET_UNET: "A 2D U-Net with a MobileNetV4 encoder",
    ArchitectureName.UNET_3D: "A 3D U-Net",
}
_OPTIMIZER_NAMES = {"sgd": "SGD", "adamw": "AdamW", "muon": "Muon and AdamW"}
_WEIGHTS_SOURCE_NAMES = {
    "imagenet": "ImageNet weights",
    "random": "random weights",
    "file": "a weights file given by the user",
}


def format_methods_paragraph(
    plan: Plan,
    training_metadata: Mapping[str, Any],
    cohort_sizes: Mapping[Role, str],
    summaries: Sequence[EvaluationSummary],
) -> str:
    """Describe a run's network, data, training, inference and scores.

    Args:
        plan: The run's plan.
        training_metadata: The `training` section of the model's metadata.
        cohort_sizes: The result of `format_cohort_size` for each role that has cases. It is used for runs that did not
            record their scan usage.
        summaries: The run's evaluation summaries.

    Returns:
        One paragraph of plain text.
    """
    recipe = plan.recipe
    class_names = join_with_and([label_class.display_name for label_class in plan.classes])
    verb = "were" if len(plan.classes) > 1 else "was"
    patch_size = " by ".join(map(str, plan.setup.patch_size))
    sentences = [
        f"{class_names} {verb} segmented with DCCLNetSlicer {training_metadata['engine_version']}, "
        "an independent implementation of DCCLNet (J. Imaging 2024, 10(5), 118).",
        *_describe_training(plan, training_metadata, cohort_sizes),
        _describe_preprocessing(plan),
        f"Training took {training_metadata['steps']:,} steps of {plan.setup.batch_size} patches of {patch_size} "
        f"pixels, with a cross-entropy and Dice loss, {_OPTIMIZER_NAMES[recipe.optimizer]}, and seed {plan.seed}.",
    ]
    if not training_metadata.get("finished"):
        sentences.append("It was stopped before the end of its schedule.")
    tta_transform_count = len(plan.inference_config.tta.transforms)
    if tta_transform_count > 1:
        sentences.append(f"Test-time augmentation averaged {tta_transform_count} predictions.")
    if plan.inference_config.postprocessing.pass_count:
        sentences.append("Small connected components of low confidence were removed.")
    sentences += [_describe_scores(summary) for summary in summaries]
    return " ".join(sentences)


def format_cohort_size(scan_count: int, patient_count: int) -> str:
    """Format `scan_count` and `patient_count` as in "3 scans of 2 patients"."""
    return f"{format_count(scan_count, 'scan')} of {format_count(patient_count, 'patient')}"


def _describe_preprocessing(plan: Plan) -> str:
    preprocessing = plan.preprocessing
    if plan.recipe.size:
        description = f"resized to {plan.recipe.size} by {plan.recipe.size} pixels"
    else:
        unit = "mm" if preprocessing.storage_convention.has_spacing else "voxels"
        description = f"resampled to a pixel spacing of {preprocessing.target_spacing_mm:.2g} {unit}"
    if preprocessing.anisotropy:
        description += f" and a slice spacing {preprocessing.anisotropy:.2g} times as large"
    if preprocessing.neighbor_count:
        description += f", with {preprocessing.neighbor_count} neighboring slices on each side"
    return f"Slices were {description}."


def _describe_initial_weights(plan: Plan) -> str:
    if plan.is_warm_start:
        return "an earlier model"
    weights_source = plan.recipe.get_weights_source(MOBILENET_WEIGHTS) if plan.uses_pretrained_encoder else "random"
    return _WEIGHTS_SOURCE_NAMES[weights_source]


def _describe_training(
    plan: Plan, training_metadata: Mapping[str, Any], cohort_sizes: Mapping[Role, str]
) -> Iterator[str]:
    recipe = plan.recipe
    usage = ScanUsage.from_json(training_metadata.get("usage"))
    if usage:
        cohort_sizes = {
            Role.LABELED: format_cohort_size(usage.labeled_scan_count, usage.labeled_patient_count),
            Role.UNLABELED: format_cohort_size(usage.unlabeled_scan_count, usage.unlabeled_patient_count),
            Role.VALIDATION: format_cohort_size(usage.validation_scan_count, usage.validation_patient_count),
        }
    network = _NETWORK_DESCRIPTIONS[plan.architecture.name]
    initial_weights = _describe_initial_weights(plan)
    yield f"{network}, initialized from {initial_weights}, was trained on labels for {cohort_sizes[Role.LABELED]}."

    unlabeled_size = cohort_sizes.get(Role.UNLABELED)
    if usage and usage.unlabeled_scan_count:
        yield f"It also learned from {unlabeled_size} without labels, through {join_with_and(usage.parts)}."
        if recipe.vit:
            swin_weights = _WEIGHTS_SOURCE_NAMES[recipe.get_weights_source(SWIN_WEIGHTS)]
            yield f"The Swin-UNet was initialized from {swin_weights}."
    elif usage or not recipe.uses_unlabeled_data:
        # The parent model of a warm start may have been trained with unlabeled data.
        subject = "This round of training" if plan.is_warm_start else "Training"
        yield f"{subject} was fully supervised: it used no semi-supervised part of DCCLNet."
    else:
        yield f"A further {unlabeled_size} had no labels; how many of them were used was not recorded."

    if training_metadata.get("validation_dice") is not None:
        yield (
            f"The weights of step {training_metadata['kept_step']:,} were chosen on {cohort_sizes[Role.VALIDATION]} "
            "held out for validation."
        )


def _describe_scores(summary: EvaluationSummary) -> str:
    prefix = f"In {summary.fold_count}-fold cross-validation by patient, the" if summary.fold_count else "The"
    suffix = " (mean ± standard deviation between scans)" if len(summary.cases) > 1 else ""
    return f"{prefix} Dice coefficient was {summary.dice_text} of {summary.patient_count_text}{suffix}."
