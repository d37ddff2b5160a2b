"""Jobs for Slicer's case table: discovery, checks, export and conversion. Records are passed in their encoded form."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from dcclnet_core.data.checks.dataset_checks import check_dataset
from dcclnet_core.data.checks.lineage import apply_held_out_roles
from dcclnet_core.data.discovery.dataset_yaml import DATASET_FILE_NAME, is_dataset_file
from dcclnet_core.data.discovery.external_metadata import find_label_convention
from dcclnet_core.data.discovery.loader import load_dataset
from dcclnet_core.data.export import copy_labels, copy_scan, export_dataset
from dcclnet_core.data.series_selection import DicomStudy, select_similar_series
from dcclnet_core.data.synthetic import write_phantom
from dcclnet_core.errors import InputError
from dcclnet_core.geometry.grid import Grid
from dcclnet_core.io.formats.nifti_label_table import has_label_table
from dcclnet_core.io.image_reader import read_header
from dcclnet_core.io.label_reader import read_labels
from dcclnet_core.messages import Message
from dcclnet_core.schemas.cases import Case, Dataset, Role, ScanSource
from dcclnet_core.schemas.dataset_options import FourthAxis, LabelOptions
from dcclnet_core.schemas.events import EventCallback, Finding
from dcclnet_core.schemas.filenames import SCENE_EXTENSION, SEGMENTATION_EXTENSION, get_stem
from dcclnet_core.schemas.label_classes import LabelClass
from dcclnet_core.storage.file_index import list_files
from dcclnet_core.storage.output_manifest import OutputManifest
from dcclnet_core.storage.project import Project
from dcclnet_core.utils.codec import decode, encode

_SAMPLE_ROLES = (*[Role.LABELED] * 4, Role.VALIDATION, Role.TEST, *[Role.UNLABELED] * 6)
_PARTIAL_ANNOTATION_CODES = ("partly-drawn", "partly-accepted")


def discover_cases(
    on_event: EventCallback, *, data_directory: str, labels_path: str | None, fourth_axis: FourthAxis | None = None
) -> dict[str, Any]:
    """List the cases and the saved Slicer scenes in a directory.

    Args:
        on_event: Unused.
        data_directory: The directory to search. Without `labels_path`, a dataset file in it, such as the one that
            `export_cases` writes, defines the cases.
        labels_path: A separate directory of labels, or None.
        fourth_axis: The meaning of the fourth axis of 4D scans, or None if it is not specified.

    Returns:
        The encoded `Dataset`, with the paths of the `.mrb` files under `scenes`, for Slicer to open.

    Raises:
        InputError: The directory or its dataset file cannot be read.
    """
    dataset_path = Path(data_directory, DATASET_FILE_NAME)
    if not labels_path and is_dataset_file(dataset_path):
        return encode(load_dataset(dataset_path, fourth_axis=fourth_axis)) | {"scenes": []}
    dataset = load_dataset(data_directory, labels_path, fourth_axis=fourth_axis)
    findings = tuple(finding for finding in dataset.findings if finding.code != "saved-scenes")
    has_scenes = findings != dataset.findings
    skipped_paths = list_files(Path(data_directory)).skipped_paths if has_scenes else []
    scene_paths = [path for path in skipped_paths if path.suffix.lower() == SCENE_EXTENSION]
    manifest = OutputManifest()
    cases = tuple(_add_value_names(case, manifest) for case in dataset.cases)
    return encode(replace(dataset, cases=cases, findings=findings)) | {"scenes": scene_paths}


def _add_value_names(case: Case, manifest: OutputManifest) -> Case:
    """Store the class names in the case, because the table's classes change with Ask again and with each import."""
    if not case.label_path or case.options.value_names or manifest.has_entry(case.label_path):
        return case
    value_names = find_label_convention(case.label_path, manifest).options.value_names
    return replace(case, options=replace(case.options, value_names=value_names))


def propose_series(
    on_event: EventCallback, *, labeled_sources: list[dict[str, Any]], studies: list[dict[str, Any]]
) -> dict[str, Any]:
    """Select the DICOM series that resemble the labeled scans.

    Args:
        on_event: Receives progress events.
        labeled_sources: The encoded `ScanSource` of each labeled scan.
        studies: Each study's `patient` and `series`, which is a list of file paths per series.

    Returns:
        The encoded result of `select_similar_series`.
    """
    dicom_studies = [
        DicomStudy(study["patient"], [[Path(path) for path in series_paths] for series_paths in study["series"]])
        for study in studies
    ]
    sources = [decode(ScanSource, source) for source in labeled_sources]
    return encode(select_similar_series(sources, dicom_studies, on_event))


def check_cases(on_event: EventCallback, *, dataset: dict[str, Any], project_directory: str) -> dict[str, Any]:
    """Run the dataset checks.

    Args:
        on_event: Unused.
        dataset: The encoded `Dataset`.
        project_directory: The project whose earlier rounds are checked for patient leakage.

    Returns:
        The JSON form of the dataset report.
    """
    decoded_dataset = Dataset.from_json(dataset)
    unscored_findings = [
        Finding(
            "test-without-label",
            "warning",
            Message("{path} has no label, so it will not be scored.", path=case.image_path),
            case.name,
        )
        for case in decoded_dataset.cases
        if case.role is Role.TEST and not case.label_path
    ]
    report = check_dataset(
        replace(decoded_dataset, findings=(*decoded_dataset.findings, *unscored_findings)),
        previous_rounds=Project(Path(project_directory)).read_rounds(),
    )
    # Slicer has no dataset file in which to declare an annotation complete, so these findings offer it as a choice.
    findings = tuple(
        replace(finding, choices=("empty_slices=complete",)) if finding.code in _PARTIAL_ANNOTATION_CODES else finding
        for finding in report.findings
    )
    return replace(report, findings=findings).to_json()


def export_cases(
    on_event: EventCallback, *, dataset: dict[str, Any], output_directory: str, project_directory: str
) -> None:
    """Export a dataset for use outside Slicer. No case is dropped, because the caller identifies cases by index.

    Args:
        on_event: Receives progress events.
        dataset: The encoded `Dataset`.
        output_directory: The directory to write.
        project_directory: The project. It is not exported, so its held-out patients are exported as test cases.

    Raises:
        InputError: A case cannot be read, or `output_directory` cannot be used.
    """
    decoded_dataset = Dataset.from_json(dataset)
    if previous_rounds := Project(Path(project_directory)).read_rounds():
        report = check_dataset(decoded_dataset, previous_rounds=previous_rounds)
        decoded_dataset = apply_held_out_roles(decoded_dataset, report.cases, unlabeled_role=Role.TEST)
    export_dataset(decoded_dataset, Path(output_directory), on_event)


def convert_case(
    on_event: EventCallback,
    *,
    source: dict[str, Any] | None,
    include_scan: bool,
    label_path: str | None,
    label_options: dict[str, Any],
    output_directory: str,
    classes: Sequence[dict[str, Any]] = (),
) -> dict[str, Any]:
    """Convert a case to NRRD files that Slicer loads exactly as the engine reads the originals.

    Args:
        on_event: Unused.
        source: The encoded `ScanSource`, or None to convert only the label. Only the first modality is converted.
        include_scan: Whether to write the scan. If False, `source` only supplies the label's frame and grid.
        label_path: The label file or mask directory, or None.
        label_options: The encoded `LabelOptions`.
        output_directory: The directory to write.
        classes: The encoded `LabelClass` of each class, to name the values of a label that has no names.

    Returns:
        The paths under `image` and `label`. A path is None if the file was not written, as for an unreadable label.

    Raises:
        InputError: The scan cannot be read.
    """
    scan_source = decode(ScanSource, source) if source else None
    output_scan_path = Path(output_directory, "scan.nrrd")
    output_label_path = Path(output_directory, f"label{SEGMENTATION_EXTENSION}")
    if scan_source and include_scan:
        copy_scan(replace(scan_source, extra_modality_paths=()), [output_scan_path], compressed=False)
    if label_path:
        options = decode(LabelOptions, label_options)
        label_classes = [decode(LabelClass, label_class) for label_class in classes]
        with suppress(InputError):  # `check_cases` reports the error, and the scan can still be displayed
            frame_number = scan_source.frame_number if scan_source else None
            named_options = _add_segment_names(options, Path(label_path), label_classes)
            grid = _find_replacement_grid(scan_source, Path(label_path), options)
            scan_grid = read_header(scan_source.image_path, "image").grid if scan_source else None
            copy_labels(
                Path(label_path), output_label_path, frame_number, grid, options=named_options, scan_grid=scan_grid
            )
    output_paths = {"image": output_scan_path, "label": output_label_path}
    return {key: path if path.exists() else None for key, path in output_paths.items()}


def _add_segment_names(options: LabelOptions, label_path: Path, classes: Sequence[LabelClass]) -> LabelOptions:
    """Return the options under which the converted label names its segments as the dataset does."""
    if options.ignore_label is None:
        convention = find_label_convention(label_path, OutputManifest())
        options = replace(options, ignore_label=convention.options.ignore_label)
    if options.value_names or has_label_table(label_path):
        return options
    return replace(options, value_names=tuple((label_class.value, label_class.display_name) for label_class in classes))


def _find_replacement_grid(source: ScanSource | None, label_path: Path, options: LabelOptions) -> Grid | None:
    """Return the scan's grid if `label_header` substitutes it for the label's, and otherwise None."""
    if not (source and options.label_header):
        return None
    labels = read_labels(label_path, source.frame_number)
    resampled = labels.resample_to_grid(read_header(source.image_path, "image").grid, source.image_path, options)
    return resampled.grid if resampled.uses_scan_header else None


def create_sample_cases(on_event: EventCallback, *, output_directory: str) -> dict[str, Any]:
    """Write synthetic scans and labels into `output_directory`, and return their encoded `Dataset`."""
    cases = []
    for seed, role in enumerate(_SAMPLE_ROLES):
        labels_directory = None if role is Role.UNLABELED else Path(output_directory, "labels")
        scan_path = write_phantom(seed, Path(output_directory, "scans"), labels_directory)
        name = get_stem(scan_path)
        label_path = labels_directory / f"{name}{SEGMENTATION_EXTENSION}" if labels_directory else None
        cases.append(Case(name, scan_path, label_path, name, role))
    return encode(Dataset(tuple(cases)))
