"""UI strings: engine messages rendered with button and node names, and the titles of findings and their choices."""

from collections.abc import Mapping
from pathlib import Path

from dcclnet_core.messages import render_message
from dcclnet_core.schemas.error_hints import ErrorHint
from dcclnet_core.schemas.events import Finding
from dcclnet_core.utils.formatting import format_count

ERROR_HINT_TEXTS = {
    ErrorHint.RESUME_TRAINING: "Press Resume.",
    ErrorHint.INCREASE_TIME_BUDGET: "Choose more minutes.",
    ErrorHint.REDUCE_MEMORY_USAGE: "Close other programs and press Resume, or train again with the automatic recipe.",
    ErrorHint.STABILIZE_TRAINING: "Train again with the automatic recipe, or with another seed under Advanced.",
    ErrorHint.SELECT_OTHER_DEVICE: "Under Advanced, set Device to Automatic.",
    ErrorHint.PROVIDE_VIT_WEIGHTS: "Press Set up, or switch Cross teaching off under Advanced.",
    ErrorHint.PROVIDE_ENCODER_WEIGHTS: "Press Set up to get it, from a prepared folder if this computer is offline.",
    ErrorHint.PROVIDE_VALID_MODEL: "Choose a model that DCCLNet trained or exported.",
    ErrorHint.MATCH_WARM_START_NETWORK: "Press Train to train a new model.",
    ErrorHint.AVOID_WARM_START_LEAKAGE: "Press Train to train a new model, or change those scans' roles.",
    ErrorHint.PROVIDE_SOURCE_RUN: "Press Train to train a new model.",
    ErrorHint.RELEASE_HELD_OUT_PATIENT: (
        "Change its role to Test, or release the patient. Later scores then leave this patient out."
    ),
    ErrorHint.LABEL_MORE_PATIENTS: "Outline a scan of another patient, and train again.",
    ErrorHint.ADD_LABELS: "Outline a few in Segment Editor, then press Add from scene.",
    ErrorHint.RESOLVE_AMBIGUOUS_PAIRING: "Click the scan's row and choose its segmentation.",
    ErrorHint.RESOLVE_UNPAIRED_LABEL: "If it belongs to a scan, click that row and choose it as the segmentation.",
    ErrorHint.ACCEPT_PREDICTIONS_AS_LABELS: "To train on one, click its scan's row and choose it as the segmentation.",
    ErrorHint.USE_DATASET_FILE: "To use its roles, remove these rows and add the folder that holds that file.",
    ErrorHint.ASSIGN_HELD_OUT_ROLE: "If you will score them, click their rows and change the role.",
    ErrorHint.KEEP_PATIENT_IN_ONE_SPLIT: (
        "Give one patient's scans the same role or, if these are different people, correct Patient."
    ),
    ErrorHint.DECLARE_CLASS_NAMES: "Type the name that each number stands for below.",
    ErrorHint.IMPORT_SLICER_SCENES: "Press Add folder, and choose the folder that holds it.",
    ErrorHint.ADD_MISSING_MODALITY: "Add the missing one, or change this scan's role to Ignored.",
    ErrorHint.PROVIDE_ALL_MODALITIES: (
        "List the scan under Scans with just the sequences that the model learned from: "
        "select their rows and press Join or, for a 4D file, say that its frames are MR sequences."
    ),
    ErrorHint.SPECIFY_LABEL_FRAME: (
        "If it outlines one frame, click that frame's row and choose the file. If the frames are MR sequences, say so."
    ),
    ErrorHint.USE_SCAN_HEADER: "If it was drawn on this scan, say that only its header is wrong.",
    ErrorHint.SPECIFY_SCAN_HEADER: (
        "Say whether the headers are right, or this scan has the axis order, flips and voxel size of the labelled "
        "scans. If neither is true, load it again from a file that has its header."
    ),
    ErrorHint.SPECIFY_MODALITY: "Change the role of scans that do not belong to Ignored, or say how to scale them all.",
    ErrorHint.DECLARE_ANNOTATION_COMPLETE: "If nothing was skipped, say that it is complete.",
    ErrorHint.SPECIFY_EMPTY_SLICES: "Draw them in Segment Editor, or say why they are empty.",
    ErrorHint.CONFIRM_DEFAULT_NAMES: "Rename or merge them, or confirm that equal names mean the same.",
    ErrorHint.CONFIRM_SIMILAR_NAMES: "Say whether they are one or two.",
    ErrorHint.SPECIFY_MISSING_STRUCTURES: "Draw or rename it in Segment Editor, or say why segments are missing.",
}
"""The text of each hint in Slicer, which names buttons where the command line names options."""
_FINDING_TITLE_BY_CODE = {
    "blank-scan": "Blank scan",
    "borrowed-header": "Header replaced",
    "default-segment-names": "Default names",
    "draft-as-reference": "Draft cannot score",
    "duplicate-scan": "Listed twice",
    "empty-slices": "Empty slices",
    "label-header": "Misaligned",
    "label-outside-scan": "Drawn outside",
    "lookalike-classes": "Similar names",
    "missing-sequence": "Sequence missing",
    "missing-structure": "Segment missing",
    "modality": "CT or not?",
    "names-and-numbers": "Unnamed labels",
    "no-background": "No background",
    "overlapping-segments": "Overlap",
    "overlapping-scans": "Copy of a scan",
    "partly-accepted": "Partly accepted",
    "partly-drawn": "Partly drawn",
    "patient-on-both-sides": "Patient in two roles",
    "role-without-label": "No segmentation",
    "scan-header": "Header lost?",
    "set-aside": "Kept for testing",
    "shared-noise": "Same noise",
    "test-without-label": "No segmentation",
    "unedited-draft": "Unedited draft",
    "unknown-structure": "Extra segment",
    "unlike-scan": "Unlike the others",
    "unreadable-scan": "Cannot be read",
    "unusable-label": "Unusable outline",
}
# A key is a complete choice (`key=value`), a choice's key, or a finding code.
_CHOICE_TITLES = {
    "missing_structures=absent": "Not in the scan",
    "missing_structures=not-drawn": "There, but not drawn",
    "empty_slices=background": "Nothing is there",
    "empty_slices=not-drawn": "I skipped them",
    "empty_slices=complete": "It is complete",
    "label_header=scan": "Only the header is wrong",
    "scan_header=stated": "The headers are right",
    "scan_header=labelled": "Stored like the labelled scans",
    "modality=ct": "All are CT",
    "modality=other": "Scale each on its own",
    "release": "Release this patient",
    "segments": "They are one structure",
    "default-segment-names": "Equal names mean the same",
    "lookalike-classes": "They are two structures",
}


def format_engine_message(message: str, display_names: Mapping[Path, str] | None = None) -> str:
    """Render an engine message with Slicer's hints and with display names in place of paths.

    Args:
        message: A `Message`. A plain `str` has no parameters to render.
        display_names: The name of the node or case that each path stands for. Names are shown in quotation marks.

    Returns:
        The text to show to the user.
    """
    quoted_names = {
        path: f"\N{LEFT DOUBLE QUOTATION MARK}{name}\N{RIGHT DOUBLE QUOTATION MARK}"
        for path, name in (display_names or {}).items()
    }
    return render_message(message, {hint.name: text for hint, text in ERROR_HINT_TEXTS.items()}, quoted_names)


def get_finding_title(finding: Finding) -> str:
    """Return a title for `finding` that fits the Status column, or its severity if its code has no title."""
    return _FINDING_TITLE_BY_CODE.get(finding.code, finding.severity.capitalize())


def get_choice_title(choice: str, finding_code: str = "") -> str:
    """Return the button text for a choice that resolves a finding.

    Args:
        choice: One of `Finding.choices`, such as `scan_header=stated`.
        finding_code: The code of the finding. It selects the title of a choice that has none by its text or its key.

    Returns:
        The title, or `choice` itself if none is defined.
    """
    choice_key = choice.partition("=")[0]
    return _CHOICE_TITLES.get(choice) or _CHOICE_TITLES.get(choice_key) or _CHOICE_TITLES.get(finding_code, choice)


def format_remaining_time(seconds: float) -> str:
    """Format `seconds` as remaining time: in seconds below 90 seconds, and with hours from 120 minutes."""
    minutes = round(seconds / 60)
    if minutes >= 120:
        return f"{minutes // 60} hours {minutes % 60} minutes left"
    if seconds >= 90:
        return f"{minutes} minutes left"
    return f"{format_count(max(round(seconds), 1), 'second')} left"
