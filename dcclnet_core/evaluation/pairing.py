"""Pair prediction files with reference files by name."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from dcclnet_core.data.discovery.mask_directories import list_predictions_and_references
from dcclnet_core.data.discovery.pairing import ScanFinder
from dcclnet_core.errors import InputError
from dcclnet_core.io.image_reader import count_frames, is_frame_annotated, list_hdf5_datasets
from dcclnet_core.schemas import filenames
from dcclnet_core.schemas.dataset_options import LabelOptions
from dcclnet_core.storage.file_index import DiscoveredFile, create_name_matcher
from dcclnet_core.utils.formatting import format_truncated_list


@dataclass(frozen=True)
class EvaluationPair:
    """A prediction and its reference, or one frame of each."""

    name: str
    prediction_path: Path
    reference_path: Path
    frame_number: int | None = None
    """The frame of a 4D file, numbered from 1. None if no frame is selected."""
    label_options: LabelOptions = field(default_factory=LabelOptions)
    """The options for reading the reference. Their `segments` also apply to the prediction."""


def pair_predictions_with_references(predictions: Path, references: Path) -> tuple[list[EvaluationPair], list[str]]:
    """Pair each prediction with the reference that has a matching name.

    Args:
        predictions: A label file or a directory of label files.
        references: The reference file or directory. Two single files are paired regardless of their names.

    Returns:
        The pairs, with one per annotated frame of a 4D reference, and notes that list the unpaired files.

    Raises:
        InputError: No names match, a match is ambiguous, or two paired files have different frame counts.
    """
    if predictions.is_file() and references.is_file():
        _, frame_number = filenames.split_frame_suffix(filenames.get_pairing_key(references))
        pair = EvaluationPair(filenames.get_stem(predictions), predictions, references, frame_number or None)
        return _expand_frames(pair), []
    prediction_files, reference_files = list_predictions_and_references(predictions, references)
    reference_files = select_label_files(reference_files)
    prediction_files = _exclude_scans(prediction_files)

    pair_by_reference = _pair_by_name(prediction_files, reference_files)
    # A remaining reference may annotate a single frame of a 4D prediction.
    paired_predictions = {pair.prediction_path for pair in pair_by_reference.values()}
    prediction_finder = ScanFinder(prediction_files, "label")
    for reference in reference_files:
        if reference.path in pair_by_reference:
            continue
        matches, frame_number = prediction_finder.find_scans(reference)
        if len(matches) == 1 and matches[0].path not in paired_predictions and frame_number != 0:
            name = filenames.append_frame_suffix(matches[0].name, frame_number)
            pair_by_reference[reference.path] = EvaluationPair(name, matches[0].path, reference.path, frame_number)
    if not pair_by_reference:
        raise InputError(
            "no-matching-files",
            "No file in {predictions} is named like one in {references}. Check both paths and the names.",
            predictions=predictions,
            references=references,
        )

    pairs = [frame_pair for pair in pair_by_reference.values() for frame_pair in _expand_frames(pair)]
    scored_paths = {path for pair in pairs for path in (pair.prediction_path, pair.reference_path)}
    notes = []
    if unpaired_predictions := [file.path for file in prediction_files if file.path not in scored_paths]:
        notes.append(f"Not scored, as there is no reference: {format_truncated_list(unpaired_predictions)}.")
    if unpaired_references := [file.name for file in reference_files if file.path not in pair_by_reference]:
        notes.append(f"Not scored, as there is no prediction: {format_truncated_list(unpaired_references)}.")
    return pairs, notes


def select_label_files(files: list[DiscoveredFile]) -> list[DiscoveredFile]:
    """Return the `files` that are marked as labels by name, directory or HDF5 dataset, or all if none is marked."""
    return [file for file in files if _is_marked_as_label(file)] or files


def _pair_by_name(
    prediction_files: Sequence[DiscoveredFile], reference_files: Sequence[DiscoveredFile]
) -> dict[Path, EvaluationPair]:
    """Return the pairs by reference path."""
    find_references = create_name_matcher(reference_files)
    pair_by_reference: dict[Path, EvaluationPair] = {}
    for prediction in prediction_files:
        matches = find_references(prediction) or find_references(_strip_first_channel_suffix(prediction))
        if not matches:
            continue
        if len(matches) > 1:
            raise InputError(
                "multiple-references",
                "{path} matches several references: {reference_paths}. Keep one.",
                path=prediction.path,
                reference_paths=format_truncated_list([file.path for file in matches]),
            )
        reference_path = matches[0].path
        if reference_path in pair_by_reference:
            raise InputError(
                "multiple-predictions",
                "{first_path} and {second_path} both match {reference_path}. Keep one.",
                first_path=pair_by_reference[reference_path].prediction_path,
                second_path=prediction.path,
                reference_path=reference_path,
            )
        pair_by_reference[reference_path] = EvaluationPair(prediction.name, prediction.path, reference_path)
    return pair_by_reference


def _is_marked_as_label(file: DiscoveredFile) -> bool:
    if dataset_names := list_hdf5_datasets(file.path):
        return "label" in dataset_names
    return file.is_label_candidate


def _exclude_scans(files: Sequence[DiscoveredFile]) -> list[DiscoveredFile]:
    """Among files with the same pairing key, select those whose name or directory marks them as labels, if any does."""
    groups = defaultdict(list)
    for file in files:
        pairing_key = filenames.get_pairing_key(_strip_first_channel_suffix(file).logical_path)
        groups[file.case_directory_names, pairing_key].append(file)
    selected_files = []
    for group in groups.values():
        selected_files += [file for file in group if file.is_label_candidate] or group
    return selected_files


def _strip_first_channel_suffix(file: DiscoveredFile) -> DiscoveredFile:
    """Remove `_0000`: a prediction is named after the first channel of its scan, and a reference has no such suffix."""
    return file.without_channel_suffix if filenames.parse_channel_index(file.path) == 0 else file


def _expand_frames(pair: EvaluationPair) -> list[EvaluationPair]:
    """Return one pair per annotated frame of a 4D reference, or else only `pair`."""
    frame_count = count_frames(pair.reference_path, "label")
    if frame_count == 1:
        return [pair]
    prediction_frame_count = count_frames(pair.prediction_path, "label")
    if prediction_frame_count != frame_count:
        raise InputError(
            "frame-count-mismatch",
            "{reference_path} has {frame_count} frames, and {prediction_path} has {prediction_frame_count}. "
            "Use files with the same number of frames.",
            reference_path=pair.reference_path,
            frame_count=frame_count,
            prediction_path=pair.prediction_path,
            prediction_frame_count=prediction_frame_count,
        )
    return [
        replace(pair, name=filenames.append_frame_suffix(pair.name, frame_number), frame_number=frame_number)
        for frame_number in range(1, frame_count + 1)
        if is_frame_annotated(pair.reference_path, frame_number)
    ]
