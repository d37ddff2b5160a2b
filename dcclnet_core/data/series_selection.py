"""Select from each DICOM study the series that is most similar to the labeled scans."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dcclnet_core.data.discovery.frames import expand_frames
from dcclnet_core.errors import InputError
from dcclnet_core.io.dicom import reader as dicom
from dcclnet_core.io.image_reader import has_constant_intensity, read_scan
from dcclnet_core.messages import Message, join_messages
from dcclnet_core.preprocessing.reference_statistics import ReferenceStatistics
from dcclnet_core.preprocessing.scan_descriptor import ScanDescriptor
from dcclnet_core.schemas.cases import Case, Dataset, Role, ScanSource, deduplicate_case_names
from dcclnet_core.schemas.events import Event, EventCallback, Finding


@dataclass(frozen=True)
class DicomStudy:
    """Lists the series of one study in Slicer's DICOM database."""

    patient: str
    """The patient name. If it is empty, the patient ID in the DICOM headers is used."""
    series_files: Sequence[Sequence[Path]]
    """The file paths of each series."""


def select_similar_series(
    labeled_sources: Sequence[ScanSource], studies: Sequence[DicomStudy], on_event: EventCallback
) -> Dataset:
    """Select at most one series per study, by modality, plane, field of view and thumbnail correlation.

    Args:
        labeled_sources: The scans to compare each series with.
        studies: The studies to select from.
        on_event: Called with a progress event before each study.

    Returns:
        The selected series as unlabeled cases, one per frame. A study without a similar series adds a finding.

    Raises:
        InputError: A labeled scan has several modalities, or none of them can be read.
    """
    for source in labeled_sources:
        if source.extra_modality_paths or source.has_stacked_modalities:
            raise InputError(
                "series-selection-multiple-modalities",
                "{scan} is labeled and has several sequences, so one series per study is not sufficient.",
                scan=source.description,
            )
    labeled_descriptors = []
    for source in labeled_sources:
        with suppress(InputError):  # the dataset check reports unreadable scans
            labeled_descriptors.append(ScanDescriptor.from_scan(read_scan(source.image_path, source.frame_number)))
    if not labeled_descriptors:
        raise InputError(
            "no-readable-labeled-scans",
            "None of the labeled scans can be read, so there is nothing to compare the series with.",
        )
    statistics = ReferenceStatistics.from_descriptors(labeled_descriptors)

    def compute_dissimilarity(candidate: tuple[dicom.DicomSeries, ScanDescriptor]) -> tuple[int, float]:
        _, descriptor = candidate
        difference_count = len(list(statistics.describe_scan_differences(descriptor)))
        return difference_count, -_compute_mean_correlation(descriptor, labeled_descriptors)

    cases = []
    findings: list[Finding] = []
    for study_index, study in enumerate(studies):
        progress_text = f"Comparing study {study_index + 1} of {len(studies)}."
        on_event(Event("progress", progress_text, {"progress": study_index / len(studies)}))
        candidates = _read_candidate_series(study, findings)
        if not candidates:
            continue
        series, descriptor = min(candidates, key=compute_dissimilarity)
        patient = study.patient or series.patient or f"study{study_index + 1}"
        name = f"{patient}/{series.display_name}"
        if differences := list(statistics.describe_scan_differences(descriptor)):
            message = Message(
                "Skipped a study, as even its closest series, {name}, {differences}.",
                name=name,
                differences=join_messages("; it ", differences),
            )
            findings.append(Finding("unlike-study", "note", message))
        else:
            cases.append(Case(name, series.path, None, patient, Role.UNLABELED))
    return expand_frames(Dataset(deduplicate_case_names(cases), findings=tuple(findings)), "frames")


def _read_candidate_series(
    study: DicomStudy, findings: list[Finding]
) -> list[tuple[dicom.DicomSeries, ScanDescriptor]]:
    """Return the usable series of `study`, and append a note to `findings` for each unreadable one.

    The DICOM reader does not list localizers, segmentations or reports as series, so they are never candidates.
    """
    candidates = []
    seen_paths = set()
    for files in filter(None, study.series_files):
        try:
            for series in _find_series(files):
                if series.path in seen_paths:  # one stack may span several series of the database
                    continue
                seen_paths.add(series.path)
                scan = read_scan(series.path, 1)
                if not has_constant_intensity(scan):
                    candidates.append((series, ScanDescriptor.from_scan(scan)))
        except InputError as error:
            findings.append(Finding("unreadable-series", "note", Message("Skipped a series. {cause}", cause=error)))
    return candidates


def _find_series(paths: Sequence[Path]) -> list[dicom.DicomSeries]:
    """Return the series, as the DICOM reader groups them, that contain any of `paths`."""
    for path in paths:
        if not path.is_file():
            raise InputError(
                "dicom-database-file-missing",
                "{path} is in the DICOM database, but no longer exists. Import it again.",
                path=path,
            )
    path_set = set(paths)
    spans_directories = len({path.parent for path in paths}) > 1
    if spans_directories and not path_set <= set(dicom.get_dicom_series(paths[0]).file_paths):
        raise InputError(
            "dicom-series-spans-directories",
            "The series of {path} is spread over several directories. Load it to use it.",
            path=paths[0],
        )
    contents = dicom.read_dicom_directory(paths[0].parent)
    if corrupt_paths := path_set.intersection(contents.corrupt_files):
        dicom.get_dicom_series(min(corrupt_paths))  # raises the error that describes the corruption
    return [
        dicom.join_sibling_directories(series)
        for series in contents.series
        if not path_set.isdisjoint(series.file_paths)
    ]


def _compute_mean_correlation(descriptor: ScanDescriptor, labeled_descriptors: Sequence[ScanDescriptor]) -> float:
    """Return the mean correlation of thumbnails, which distinguishes contrasts and body regions."""
    return float(
        np.mean(
            [np.vdot(descriptor.thumbnail, labeled_descriptor.thumbnail) for labeled_descriptor in labeled_descriptors]
        )
    )
