"""Build a dataset from directories of scans and labels."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from dcclnet_core.data.discovery.dataset_yaml import DATASET_FILE_NAME
from dcclnet_core.data.discovery.directory_scan import (
    DirectoryContents,
    create_skipped_file_findings,
    is_scan,
    list_directory_contents,
)
from dcclnet_core.data.discovery.external_metadata import apply_conventions
from dcclnet_core.data.discovery.held_out_filter import exclude_held_out_patients
from dcclnet_core.data.discovery.mask_directories import find_unmarked_label_files, group_masks_by_directory
from dcclnet_core.data.discovery.nnunet_layout import (
    ListedFiles,
    check_channel_counts,
    create_label_definition_findings,
    find_dataset_jsons,
    find_extension_mismatches,
    find_listed_files,
    find_unlisted_labels,
    rebase_path,
)
from dcclnet_core.data.discovery.pairing import ScanLabelPairing, pair_scans_with_labels
from dcclnet_core.data.discovery.splits import (
    SLICE_SUFFIX_PATTERN,
    get_role_from_directory,
    read_roles_from_split_files,
    sort_by_train_list,
)
from dcclnet_core.data.draft_detection import is_unaccepted_draft
from dcclnet_core.errors import InputError
from dcclnet_core.io.image_reader import list_hdf5_datasets
from dcclnet_core.messages import Message
from dcclnet_core.schemas import filenames
from dcclnet_core.schemas.cases import Case, Dataset, Role, infer_patient_id, validate_case_count
from dcclnet_core.schemas.dataset_options import FourthAxis
from dcclnet_core.schemas.error_hints import ErrorHint
from dcclnet_core.schemas.events import Finding
from dcclnet_core.storage.file_index import (
    DATASTORE_FILE_NAME,
    FINAL_TAG,
    ORIGINAL_TAG,
    DiscoveredFile,
    is_datastore_label_directory,
)
from dcclnet_core.storage.output_manifest import OutputManifest
from dcclnet_core.utils.formatting import format_truncated_list


def load_directory_dataset(
    data_directory: Path,
    label_directory: Path | None,
    unlabeled_directory: Path | None,
    *,
    use_train_list_order: bool = False,
    fourth_axis: FourthAxis | None = None,
) -> Dataset:
    """Discover scans, pair them with labels, and assign roles from the directory layout and its metadata files.

    Args:
        data_directory: The directory of scans, or a single scan.
        label_directory: The directory of labels, or None to search for labels in `data_directory`.
        unlabeled_directory: A directory of additional scans to use without labels, or None.
        use_train_list_order: Whether to order the cases by the SSL4MIS training list, if there is one.
        fourth_axis: With `frames`, channel counts are not checked against `dataset.json`.

    Returns:
        The cases, with findings for skipped files and failed pairings. Frames of 4D scans are not expanded.

    Raises:
        InputError: A directory cannot be listed, a metadata file is invalid, there are too many scans, or
            `label_directory` holds MONAI Label predictions.
    """
    directories = [directory for directory in (data_directory, label_directory, unlabeled_directory) if directory]
    _require_final_labels(label_directory)
    listings = {directory: list_directory_contents(directory, excluded_paths=directories) for directory in directories}
    all_files = [file for listing in listings.values() for file in listing.files]
    manifest = OutputManifest()
    prediction_paths = {
        file.path for file in all_files if manifest.is_unedited_output(file.path) or is_unaccepted_draft(file.path)
    }
    data_listing = listings[data_directory]
    dataset_jsons = find_dataset_jsons(
        data_directory, [*(file.path for file in data_listing.files), *data_listing.skipped_paths]
    )
    listed_files = find_listed_files(dataset_jsons, data_directory, label_directory)
    mismatched_paths = find_extension_mismatches(all_files) - listed_files.dataset_json_by_path.keys()
    excluded_paths = {*prediction_paths, *mismatched_paths, *listed_files.dataset_json_by_path}
    files_by_directory = {
        directory: [file for file in listing.files if file.path not in excluded_paths]
        for directory, listing in listings.items()
    }

    # Separate scans from labels, and pair the files that no `dataset.json` has paired.
    data_files = _remove_slice_copies(files_by_directory[data_directory])
    unlabeled_files = []
    if unlabeled_directory and unlabeled_directory != data_directory:
        unlabeled_files = _remove_slice_copies(files_by_directory[unlabeled_directory])
    validate_case_count(sum(not file.is_label_candidate for file in (*data_files, *unlabeled_files)))
    data_scans, label_files = _partition_scans_and_labels(data_files)
    if use_train_list_order:
        data_scans = sort_by_train_list(data_directory, data_scans)
    unused_label_files = []
    if label_directory and label_directory != data_directory:
        unused_label_files = label_files
        label_files = files_by_directory[label_directory]
    unlabeled_scans, _ = _partition_scans_and_labels(unlabeled_files)
    all_scans = [*data_scans, *unlabeled_scans]
    pairing = _merge_pairings(
        listed_files.pairing, pair_scans_with_labels(all_scans, group_masks_by_directory(label_files, all_scans))
    )

    split_roles, split_findings = read_roles_from_split_files(data_directory, list(pairing.scans))
    findings = [*pairing.findings, *split_findings]
    cases, reassigned_paths = _create_cases(
        pairing, {*data_scans, *listed_files.pairing.scans}, split_roles, listed_files.role_by_path
    )
    cases, unlisted_paths = _ignore_unlisted_cases(cases, listed_files)

    if unlisted_paths:
        message = Message(
            "Skipped, as dataset.json does not list them: {paths}.", paths=format_truncated_list(unlisted_paths)
        )
        findings.append(Finding("unlisted-scans", "warning", message))
    if mismatched_paths:
        message = Message(
            "Skipped, as dataset.json declares another file_ending: {paths}.",
            paths=format_truncated_list(sorted(mismatched_paths)),
        )
        findings.append(Finding("other-file-ending", "warning", message))
    findings += create_label_definition_findings(cases, listed_files)
    if fourth_axis != "frames":
        findings += check_channel_counts(cases, listed_files, {finding.case for finding in findings})
    if reassigned_paths:
        message = Message(
            "Trained on as unlabeled, although stored as test or validation scans: {paths}. {hint}",
            paths=format_truncated_list(reassigned_paths),
            hint=ErrorHint.ASSIGN_HELD_OUT_ROLE,
        )
        findings.append(Finding("unlabelled-test-scans", "warning", message))
    if unused_label_files:
        message = Message(
            "Skipped, as --labels is specified: {paths}.",
            paths=format_truncated_list([file.path for file in unused_label_files]),
        )
        findings.append(Finding("unused-labels", "warning", message))
    metadata_paths = {directory / DATASTORE_FILE_NAME for directory in directories}
    metadata_paths |= {rebase_path(dataset_json.path, data_directory) for dataset_json in dataset_jsons}
    findings += create_skipped_file_findings(
        [
            replace(listing, skipped_paths=[path for path in listing.skipped_paths if path not in metadata_paths])
            for listing in listings.values()
        ]
    )
    findings += _create_nonfinal_tag_findings(label_directory or data_directory)
    if prediction_paths:
        message = Message(
            "Skipped, as a model's unedited results: {paths}. {hint}",
            paths=format_truncated_list(sorted(prediction_paths)),
            hint=ErrorHint.ACCEPT_PREDICTIONS_AS_LABELS,
        )
        findings.append(Finding("own-results", "note", message))

    dataset = apply_conventions(Dataset(tuple(cases), findings=tuple(findings)), listed_files.dataset_json_by_path)
    return exclude_held_out_patients(dataset, _list_dataset_file_candidates(listings))


def _partition_scans_and_labels(files: Sequence[DiscoveredFile]) -> tuple[list[DiscoveredFile], list[DiscoveredFile]]:
    label_files = {file for file in files if not is_scan(file)} | find_unmarked_label_files(files)
    return [file for file in files if file not in label_files], [file for file in files if file in label_files]


def _create_cases(
    pairing: ScanLabelPairing,
    data_scans: Collection[DiscoveredFile],
    split_roles: Mapping[DiscoveredFile, Role],
    dataset_json_roles: Mapping[Path, Role],
) -> tuple[list[Case], list[Path]]:
    """Return the cases of `pairing`, and the scans that are trained on although the layout holds them out.

    Scans that are not in `data_scans` come from the unlabeled directory, and never receive a label.
    """
    cases: list[Case] = []
    reassigned_paths = []
    for scan, extra_modality_paths in pairing.scans.items():
        patient = infer_patient_id(scan.name, scan.patient)
        case = Case(scan.name, scan.path, None, patient, Role.UNLABELED, extra_modality_paths=extra_modality_paths)
        if scan not in data_scans:
            cases.append(replace(case, role=Role.IGNORED) if scan in split_roles else case)
            continue
        layout_role = dataset_json_roles.get(scan.path) or get_role_from_directory(scan)
        scan_cases = list(_attach_labels(case, pairing.labels.get(scan, {}), split_roles.get(scan), layout_role))
        if layout_role and not layout_role.is_training and scan_cases[0].role.is_training:
            reassigned_paths.append(scan.path)
        cases += scan_cases
    return cases, reassigned_paths


def _ignore_unlisted_cases(cases: list[Case], listed_files: ListedFiles) -> tuple[list[Case], list[Path]]:
    """Return `cases` with those that `dataset.json` omits set to ignored, and the scan paths of the latter."""
    unlisted_cases = dict.fromkeys(find_unlisted_labels(cases, listed_files))
    if unlisted_cases:
        cases = [
            replace(case, label_path=None, role=Role.IGNORED) if case in unlisted_cases else case for case in cases
        ]
    return cases, [case.image_path for case in unlisted_cases]


def _list_dataset_file_candidates(listings: Mapping[Path, DirectoryContents]) -> list[Path]:
    """Return the possible dataset YAML paths below each directory, and in its parent with and without symlinks."""
    paths = [path for listing in listings.values() for path in listing.skipped_paths if path.name == DATASET_FILE_NAME]
    for directory in listings:
        paths += [parent / DATASET_FILE_NAME for parent in (directory.parent.resolve(), directory.resolve().parent)]
    return list(dict.fromkeys(paths))


def _merge_pairings(first: ScanLabelPairing, second: ScanLabelPairing) -> ScanLabelPairing:
    return ScanLabelPairing(
        first.scans | second.scans, first.labels | second.labels, [*first.findings, *second.findings]
    )


def _require_final_labels(directory: Path | None) -> None:
    if directory and directory.name == ORIGINAL_TAG and is_datastore_label_directory(directory.parent):
        raise InputError(
            "datastore-labels-not-final",
            "{directory} contains results of a MONAI Label model. Submitted labels are in {final_directory}. {hint}",
            directory=directory,
            final_directory=directory.parent / FINAL_TAG,
            hint=ErrorHint.ACCEPT_PREDICTIONS_AS_LABELS,
        )


def _create_nonfinal_tag_findings(directory: Path) -> Iterator[Finding]:
    for label_directory in filter(is_datastore_label_directory, (directory, directory / "labels")):
        tag_directories = {path.parent for path in label_directory.glob("*/*")} - {label_directory / FINAL_TAG}
        if tag_directories:
            message = Message(
                "Skipped, as not final in MONAI Label: {directories}.",
                directories=format_truncated_list(sorted(tag_directories)),
            )
            yield Finding("not-final", "note", message)


def _attach_labels(
    case: Case, labels_by_frame: Mapping[int | None, Path], split_role: Role | None, layout_role: Role | None
) -> Iterator[Case]:
    """Yield a case for each frame that has a separate label, then a case for the entire file.

    The last is omitted if only individual frames are labeled and the scan is held out.
    """
    role = split_role or layout_role or Role.LABELED
    for frame_number in sorted(filter(None, labels_by_frame)):
        yield replace(
            case,
            name=filenames.append_frame_suffix(case.name, frame_number),
            label_path=labels_by_frame[frame_number],
            role=role,
            frame_number=frame_number,
        )
    label_path = labels_by_frame.get(None)
    if label_path is None and "label" in list_hdf5_datasets(case.image_path):
        label_path = case.image_path
    if label_path:
        yield replace(case, label_path=label_path, role=role)
    elif not labels_by_frame:
        yield replace(case, role=split_role or Role.UNLABELED)
    elif role.is_training:
        yield case


def _remove_slice_copies(files: Sequence[DiscoveredFile]) -> list[DiscoveredFile]:
    """Remove the per-slice files in which SSL4MIS duplicates each training volume."""
    stems = {filenames.get_stem(file.path) for file in files}

    def is_slice_copy(file: DiscoveredFile) -> bool:
        volume_stem, suffix_count = SLICE_SUFFIX_PATTERN.subn("", filenames.get_stem(file.path))
        return suffix_count > 0 and volume_stem in stems

    return [file for file in files if not is_slice_copy(file)]
