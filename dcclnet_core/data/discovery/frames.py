"""Expand each 4D scan into one case per time frame."""

from collections import defaultdict
from dataclasses import replace

from dcclnet_core.errors import InputError
from dcclnet_core.io.image_reader import count_frames, is_frame_annotated
from dcclnet_core.messages import Message
from dcclnet_core.schemas.cases import Case, Dataset, Role, validate_case_count
from dcclnet_core.schemas.dataset_options import FourthAxis
from dcclnet_core.schemas.error_hints import ErrorHint
from dcclnet_core.schemas.events import Finding
from dcclnet_core.schemas.filenames import append_frame_suffix
from dcclnet_core.utils.parallel import map_in_parallel


def expand_frames(dataset: Dataset, fourth_axis: FourthAxis | None) -> Dataset:
    """Replace each 4D case by one case per frame, except for frames that already are cases.

    Args:
        dataset: The dataset to expand. Ignored cases are not expanded.
        fourth_axis: With `sequences`, a 4D scan stays one case with stacked modalities. None means `frames`.

    Returns:
        The expanded dataset, with an error for each label that is empty or whose frame count differs from its scan's.

    Raises:
        InputError: The number of frames exceeds the case limit.
    """
    listed_frames_by_path = defaultdict(set)
    for case in dataset.cases:
        listed_frames_by_path[case.image_path].add(case.frame_number)
    frame_counts = list(map_in_parallel(_count_expandable_frames, dataset.cases))
    validate_case_count(sum(frame_counts))
    cases: list[Case] = []
    findings = list(dataset.findings)
    for case, frame_count in zip(dataset.cases, frame_counts, strict=True):
        if frame_count == 1:
            cases.append(case)
            continue
        if fourth_axis == "sequences":
            cases.append(replace(case, has_stacked_modalities=True))
            continue
        if finding := _check_label_frame_count(case, frame_count):
            findings.append(finding)
            case = replace(case, label_path=None)
        listed_frames = listed_frames_by_path[case.image_path]
        frame_cases = [
            _create_frame_case(case, frame_number)
            for frame_number in range(1, frame_count + 1)
            if frame_number not in listed_frames
        ]
        if case.label_path and not any(frame_case.label_path for frame_case in frame_cases):
            message = Message(
                "{path} is empty in every frame. Annotate it, or remove it to use the scan unlabeled.",
                path=case.label_path,
            )
            findings.append(Finding("unusable-label", "error", message))
        cases += frame_cases
    return replace(dataset, cases=tuple(cases), findings=tuple(findings))


def _count_expandable_frames(case: Case) -> int:
    if case.frame_number or case.has_stacked_modalities or case.role is Role.IGNORED:
        return 1
    return count_frames(case.image_path, "image")


def _check_label_frame_count(case: Case, scan_frame_count: int) -> Finding | None:
    if not case.label_path:
        return None
    label_frame_count = count_frames(case.label_path, "label")
    if label_frame_count == scan_frame_count:
        return None
    message = Message(
        "{scan_path} has {scan_frame_count} frames, but {label_path} has {label_frame_count}. {hint}",
        scan_path=case.image_path,
        scan_frame_count=scan_frame_count,
        label_path=case.label_path,
        label_frame_count=label_frame_count,
        hint=ErrorHint.SPECIFY_LABEL_FRAME,
    )
    choices = ("fourth_axis=sequences",) if label_frame_count == 1 else ()
    return Finding("label-frame", "error", message, choices=choices)


def _is_frame_labeled(case: Case, frame_number: int) -> bool:
    try:
        return bool(case.label_path and is_frame_annotated(case.label_path, frame_number))
    except InputError:  # the label stays attached, so that the dataset check reports the error
        return True


def _create_frame_case(case: Case, frame_number: int) -> Case:
    frame_case = replace(case, name=append_frame_suffix(case.name, frame_number), frame_number=frame_number)
    if _is_frame_labeled(case, frame_number):
        return frame_case
    if case.role.is_training:
        return replace(frame_case, label_path=None, role=Role.UNLABELED)
    return replace(frame_case, label_path=None, role=Role.IGNORED if case.label_path else case.role)
