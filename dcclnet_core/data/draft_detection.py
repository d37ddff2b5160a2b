"""Detect labels that are unedited model predictions (drafts). They may be trained on, but are never references."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal, cast

import h5py
import nibabel

from dcclnet_core.errors import InputError
from dcclnet_core.geometry.grid import Grid
from dcclnet_core.io.draft_fingerprint import (
    compute_fingerprint,
    compute_name_digest,
    compute_slice_digests,
    parse_fingerprints,
    parse_segment_tag,
    tag_segments,
)
from dcclnet_core.io.formats.itk_headers import create_itk_reader
from dcclnet_core.io.label_reader import LabelMap, read_labels
from dcclnet_core.io.monai_datastore import find_datastore_predictions
from dcclnet_core.messages import Message
from dcclnet_core.schemas import filenames
from dcclnet_core.schemas.cases import Case, Dataset, Role
from dcclnet_core.schemas.events import Finding
from dcclnet_core.schemas.label_classes import DRAFT_TAG, Segment, get_accepted_slices
from dcclnet_core.storage.draft_records import find_original_drafts, read_result_records
from dcclnet_core.utils.formatting import format_truncated_list

_TAG_PREFIX = "DCCLNet."


def is_unedited_draft(path: Path, frame_number: int | None = None) -> bool:
    """Return whether a label has exactly the voxels that a model predicted.

    Args:
        path: The label file.
        frame_number: The frame of a 4D label, counted from 1, or None for a 3D label.

    Returns:
        True for an unedited draft. An unreadable file gives False; the caller reports it when reading the labels.
    """
    with suppress(InputError):
        records = read_result_records(path)
        if records.has_matching_checksum or any(
            _has_same_voxels(path, prediction_path, frame_number)
            for prediction_path in find_datastore_predictions(path)
        ):
            return True
        header_text = _read_header_text(path)
        if not (records.directory_fingerprints or _TAG_PREFIX in header_text):
            return False
        labels = read_labels(path, frame_number)
        if _matches_fingerprints(labels, header_text + records.file_fingerprints, records.directory_fingerprints):
            return True
        return not any(segment.fingerprint_tag for segment in labels.segments) and _is_legacy_draft(labels)
    return False


def is_unaccepted_draft(path: Path) -> bool:
    """Return whether `path` is a predicted Slicer segmentation that has been neither edited nor accepted."""
    if filenames.get_extension(path) != filenames.SEGMENTATION_EXTENSION:
        return False
    return f"{DRAFT_TAG}:" in _read_header_text(path) and is_unedited_draft(path)


def has_draft_label(case: Case) -> bool:
    """Return whether `case` has a label that is an unedited draft."""
    return case.label_path is not None and is_unedited_draft(case.label_path, case.frame_number)


def require_reference_label(case: Case) -> None:
    """Raise `InputError` if the label of `case` is an unedited draft, which cannot be a scoring reference."""
    if has_draft_label(case):
        raise InputError(
            "draft-as-reference",
            "{path} is a model's unedited draft, which cannot measure a model's accuracy.",
            path=case.label_path,
        )


def create_draft_findings(drafts: Sequence[Case]) -> Iterator[Finding]:
    """Create one finding for each role among `drafts`, the cases whose label is an unedited draft."""
    remedy = "Correct the label, or change the case's role."
    consequences: tuple[tuple[Role, Literal["error", "warning", "note"], str], ...] = (
        (Role.VALIDATION, "error", f"A validation label must be independent of the model. {remedy}"),
        (Role.TEST, "warning", f"Such a test case is not scored. {remedy}"),
        (Role.LABELED, "note", "Such a label is trained on, but is never a reference for scores."),
    )
    for role, severity, consequence in consequences:
        if cases := [case for case in drafts if case.role is role]:
            message = Message(
                "A model's draft, unedited: {paths}. {consequence}",
                paths=format_truncated_list([case.label_path for case in cases]),
                consequence=consequence,
            )
            code = "unedited-draft" if role.is_training else "draft-as-reference"
            yield Finding(code, severity, message, cases[0].name, other_cases=tuple(case.name for case in cases[1:]))


def hold_out_validation_patients(dataset: Dataset, patient_count: int, seed: int) -> Dataset:
    """Apply `Dataset.hold_out_patients` so that no unedited draft becomes a validation label.

    Args:
        dataset: The dataset to split.
        patient_count: The number of labeled patients to move to validation.
        seed: The seed of the random selection.

    Returns:
        The dataset with its new roles. A draft of a selected patient becomes an ignored case.

    Raises:
        InputError: No patient with a label that is not a draft would remain for training.
    """
    drafts = {case for case in dataset.cases if patient_count and case.role is Role.LABELED and has_draft_label(case)}
    masked_cases = tuple(
        replace(case, label_path=None, role=Role.UNLABELED) if case in drafts else case for case in dataset.cases
    )
    try:
        split_dataset = replace(dataset, cases=masked_cases).hold_out_patients(patient_count, seed)
    except InputError as error:
        if not drafts:
            raise
        raise InputError(
            error.code,
            "{cause} Unedited drafts, of which there are {draft_count}, do not count.",
            cause=error,
            draft_count=len(drafts),
        ) from error
    # Drafts that remain in training get their labels back.
    cases = tuple(
        original_case if original_case in drafts and split_case.role.is_training else split_case
        for original_case, split_case in zip(dataset.cases, split_dataset.cases, strict=True)
    )
    return replace(split_dataset, cases=cases)


def tag_segments_if_draft(
    labels: LabelMap, frame_number: int | None, segments: Sequence[Segment], grid: Grid
) -> Sequence[Segment]:
    """Fingerprint the segments of a copy, so that the copy of a draft is also detected as a draft.

    Args:
        labels: The label that is being copied.
        frame_number: Its frame, counted from 1, or None for a 3D label.
        segments: The segments of the copy, one for each of `labels.segments`.
        grid: The grid of the copy.

    Returns:
        `segments`, with fingerprint tags for `grid` if `labels` is an unedited draft.
    """
    if not is_unedited_draft(labels.path, frame_number):
        return segments
    tagged_segments = tag_segments(labels.voxels, labels.segments, grid)
    return [
        replace(segment, fingerprint_tag=tagged_segment.fingerprint_tag)
        for segment, tagged_segment in zip(segments, tagged_segments, strict=True)
    ]


def _read_header_text(path: Path) -> str:
    """Concatenate the free-text fields of the file's header."""
    with suppress(Exception):  # a damaged file can fail in any way, and reading its labels reports it
        if filenames.get_file_format(path) == filenames.NIFTI:
            header = cast(nibabel.Nifti1Image, nibabel.load(path)).header
            return ascii([header["descrip"].item(), *(extension.get_content() for extension in header.extensions)])
        if filenames.get_file_format(path) == filenames.HDF5:
            with h5py.File(path, "r", locking=False) as file:
                return ascii(list(file["label"].attrs.values()))
        reader = create_itk_reader(path)
        return "\n".join(map(reader.GetMetaData, reader.GetMetaDataKeys()))
    return ""


def _has_same_voxels(label_path: Path, prediction_path: Path, frame_number: int | None) -> bool:
    labels = read_labels(label_path, frame_number)
    prediction = read_labels(prediction_path, frame_number)
    label_fingerprint, prediction_fingerprint = (
        compute_fingerprint(label_map.voxels, [segment.value for segment in label_map.segments], label_map.grid)
        for label_map in (labels, prediction)
    )
    return not labels.has_overlaps and label_fingerprint.matches(prediction_fingerprint, labels.grid)


def _matches_fingerprints(labels: LabelMap, file_fingerprints: str, directory_fingerprints: str = "") -> bool:
    """Return whether `labels` matches a fingerprint that was recorded for its file or for any file in its directory.

    All empty labels are equal, so an empty label is compared only with `file_fingerprints`.
    """
    if labels.has_overlaps:  # a model's classes are disjoint
        return False
    tags = [parse_segment_tag(segment.fingerprint_tag or "") for segment in labels.segments]
    # Renaming a segment to the name of another class reclassifies it. Any other renaming is not an edit.
    values_by_name = {tag.name_digest: tag.value for tag in tags if tag}
    values = [
        values_by_name.get(compute_name_digest(segment), (tag or segment).value)
        for segment, tag in zip(labels.segments, tags, strict=True)
    ]
    accepted_slices = get_accepted_slices(labels.segments)
    if accepted_slices and any(tags):
        expected = {index: digest for tag in tags if tag for index, digest in tag.slice_digests.items()}
        actual = compute_slice_digests(labels.voxels, values, labels.grid)
        return all(actual.get(index) == expected.get(index) for index in accepted_slices | actual.keys())
    fingerprint = compute_fingerprint(labels.voxels, values, labels.grid)
    candidates = file_fingerprints if fingerprint.is_empty else file_fingerprints + directory_fingerprints
    return fingerprint.digest in candidates and any(
        fingerprint.matches(candidate, labels.grid) for candidate in parse_fingerprints(candidates)
    )


def _is_legacy_draft(labels: LabelMap) -> bool:
    """Detect a draft from a release that stored each segment's voxel count instead of a fingerprint."""
    if not any(segment.accepted_tag for segment in labels.segments):
        return _matches_draft_voxel_counts(labels)
    if originals := find_original_drafts(labels.path):
        return any(_matches_original(labels, read_labels(original)) for original in originals)
    # Accepting removed the counts from the label, but not from the copy in the same directory.
    copy_path = labels.path.with_name(f"draft{filenames.SEGMENTATION_EXTENSION}")
    if not copy_path.exists():
        return False
    copy = read_labels(copy_path)
    return _matches_draft_voxel_counts(copy) and _matches_original(labels, copy)


def _matches_draft_voxel_counts(labels: LabelMap) -> bool:
    counts = [segment.draft_voxel_count for segment in labels.segments]
    return any(count is not None for count in counts) and [count or 0 for count in counts] == labels.voxel_counts


def _matches_original(labels: LabelMap, original: LabelMap) -> bool:
    tagged_segments = tag_segments(original.voxels, original.segments, original.grid)
    # The original's segments are appended as empty ones, so that their tags apply by name.
    fingerprints = "".join(segment.fingerprint_tag or "" for segment in tagged_segments)
    return _matches_fingerprints(replace(labels, segments=(*labels.segments, *tagged_segments)), fingerprints)
