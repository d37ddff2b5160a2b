"""Exclude from a directory dataset the patients that a nearby dataset YAML, such as an export's, holds out."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from dcclnet_core.data.case_summary import compute_scan_digest
from dcclnet_core.data.discovery.dataset_yaml import is_dataset_file, read_dataset_file
from dcclnet_core.data.duplicate_detection import group_overlapping_digests
from dcclnet_core.data.similarity.signatures import KeypointSignature, compute_keypoint_signature
from dcclnet_core.errors import InputError
from dcclnet_core.io.dicom import reader as dicom
from dcclnet_core.io.image_reader import count_frames, has_constant_intensity, read_scan
from dcclnet_core.messages import Message
from dcclnet_core.schemas.cases import Case, Dataset, Role, ScanSource
from dcclnet_core.schemas.error_hints import ErrorHint
from dcclnet_core.schemas.events import Finding
from dcclnet_core.schemas.filenames import get_file_format, normalize_name, remove_frame_suffix
from dcclnet_core.storage.file_index import DiscoveredFile
from dcclnet_core.utils.formatting import format_truncated_list
from dcclnet_core.utils.parallel import map_in_parallel

_HELD_OUT_ROLE_PATTERN = re.compile(rb"role\W+(test|val)", re.IGNORECASE)


def exclude_held_out_patients(dataset: Dataset, yaml_paths: Iterable[Path]) -> Dataset:
    """Ignore the cases whose patients a dataset YAML reserves for testing or validation.

    Only the roles of each file are used, because its options may refer to other labels than the discovered ones.

    Args:
        dataset: The cases that were discovered in directories.
        yaml_paths: Possible dataset YAML files. Missing files and those of other programs are skipped.

    Returns:
        The dataset in which held-out training cases, and validation cases of test patients, are ignored. Findings
        report those cases, held-out scans that are missing, and unreadable files that may hold out scans.
    """
    cases = list(dataset.cases)
    findings = list(dataset.findings)
    matcher = _PatientMatcher(dataset.cases)
    for yaml_path in filter(is_dataset_file, yaml_paths):
        try:
            listed_cases = read_dataset_file(yaml_path).cases
        except InputError as error:
            content = yaml_path.read_bytes().replace(b"\0", b"")  # removing null bytes makes UTF-16 searchable
            if _HELD_OUT_ROLE_PATTERN.search(content):
                message = Message(
                    "{path} may hold some of these scans out of training, and must be corrected or renamed. {cause}",
                    path=yaml_path,
                    cause=error,
                )
                findings.append(Finding("unreadable-splits", "error", message))
            continue
        test_patients = matcher.find_matching_patients(_select_patient_cases(Role.TEST, listed_cases))
        validation_patients = matcher.find_matching_patients(_select_patient_cases(Role.VALIDATION, listed_cases))
        held_out_patients = test_patients | validation_patients
        excluded_names = []
        for index, case in enumerate(cases):
            patient = normalize_name(case.patient)
            leaks_into_training = case.role.is_training and patient in held_out_patients
            leaks_into_validation = case.role is Role.VALIDATION and patient in test_patients
            if leaks_into_training or leaks_into_validation:
                cases[index] = replace(case, role=Role.IGNORED)
                excluded_names.append(case.name)
        if excluded_names:
            message = Message(
                "Skipped, as {path} holds out their patients for testing or validation: {case_names}. {hint}",
                path=yaml_path,
                case_names=format_truncated_list(excluded_names),
                hint=ErrorHint.USE_DATASET_FILE,
            )
            findings.append(Finding("held-out-nearby", "warning", message))
        missing_paths = [
            case.image_path
            for case in listed_cases
            if case.role in (Role.TEST, Role.VALIDATION) and _is_scan_missing(case)
        ]
        if missing_paths:
            message = Message(
                "{path} holds out scans that do not exist: {missing_paths}. "
                "If they have new names, correct that file, or they may be trained on.",
                path=yaml_path,
                missing_paths=format_truncated_list(missing_paths),
            )
            findings.append(Finding("held-out-lost", "warning", message))
    return replace(dataset, cases=tuple(cases), findings=tuple(findings))


def _select_patient_cases(role: Role, listed_cases: Sequence[Case]) -> list[Case]:
    """Return all cases of the patients that have at least one case with `role`."""
    patients = {normalize_name(case.patient) for case in listed_cases if case.role is role}
    return [case for case in listed_cases if normalize_name(case.patient) in patients]


class _PatientMatcher:
    """Matches listed scans to discovered cases by path, by voxel content or, if the file is missing, by name."""

    def __init__(self, discovered_cases: Sequence[Case]) -> None:
        self._discovered_cases = discovered_cases
        self._resolve_scan_path = cache(_resolve_scan_path)
        self._read_signatures = cache(_read_signatures)

    def find_matching_patients(self, listed_cases: Sequence[Case]) -> set[str]:
        """Return the normalized patient names of the discovered cases that match any of `listed_cases`."""
        if not listed_cases:
            return set()
        paths = [path for case in listed_cases for path in case.source.file_paths]
        resolved_paths = {self._resolve_scan_path(path) for path in paths}
        digests = self._find_copy_digests(paths)
        missing_cases = list(filter(_is_scan_missing, listed_cases))
        missing_names = {normalize_name(remove_frame_suffix(case.name, case.frame_number)) for case in missing_cases}
        series_directories = {case.image_path.parent for case in missing_cases if not get_file_format(case.image_path)}

        def is_listed(case: Case) -> bool:
            if missing_names and not missing_names.isdisjoint(_list_name_suffixes(case.image_path)):
                return True
            if case.image_path.parent in series_directories and dicom.is_dicom(case.image_path):
                return True
            return any(
                self._resolve_scan_path(path) in resolved_paths
                or (digests and not digests.isdisjoint(self._read_signatures(path)))
                for path in case.source.file_paths
            )

        matches = zip(self._discovered_cases, map_in_parallel(is_listed, self._discovered_cases), strict=True)
        return {normalize_name(case.patient) for case, is_match in matches if is_match}

    def _find_copy_digests(self, listed_paths: Sequence[Path]) -> set[str]:
        """Return the digests of the scans in `listed_paths` and of the discovered scans that overlap them."""
        listed_signatures = self._collect_signatures(listed_paths)
        if not listed_signatures:
            return set()
        discovered_paths = [path for case in self._discovered_cases for path in case.source.file_paths]
        signatures = listed_signatures | self._collect_signatures(discovered_paths)
        sources = {}
        for path in (*listed_paths, *discovered_paths):
            digests = self._read_signatures(path).keys()
            if len(digests) == 1:  # a path alone does not identify one frame of a 4D scan
                sources.update(dict.fromkeys(digests, ScanSource(path)))
        groups = group_overlapping_digests(signatures, sources)
        return {digest for group in groups if not listed_signatures.keys().isdisjoint(group) for digest in group}

    def _collect_signatures(self, paths: Iterable[Path]) -> dict[str, KeypointSignature]:
        results = map_in_parallel(self._read_signatures, dict.fromkeys(paths))
        return {digest: signature for result in results for digest, signature in result.items()}


def _is_scan_missing(case: Case) -> bool:
    return not case.image_path.exists()


def _list_name_suffixes(scan_path: Path) -> Iterator[str]:
    """Return the normalized case name of `scan_path` relative to each of its ancestor directories."""
    parts = normalize_name(DiscoveredFile(scan_path, Path(scan_path.anchor)).name).split("/")
    return ("/".join(parts[start:]) for start in range(len(parts)))


def _resolve_scan_path(scan_path: Path) -> Path:
    """Return the canonical path of a scan, which is the same for every file of a DICOM series."""
    with suppress(InputError, OSError):
        if dicom.is_dicom(scan_path):
            return dicom.get_dicom_series(scan_path).path.resolve()
    return scan_path.resolve()


def _read_signatures(scan_path: Path) -> dict[str, KeypointSignature]:
    """Return each frame's signature by digest. An unreadable scan has none, and cannot be trained on either."""
    with suppress(InputError):
        frames = (read_scan(scan_path, index + 1) for index in range(count_frames(scan_path, "image")))
        return {
            compute_scan_digest(frame): compute_keypoint_signature(frame)
            for frame in frames
            if not has_constant_intensity(frame)
        }
    return {}
