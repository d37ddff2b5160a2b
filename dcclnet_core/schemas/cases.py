"""The `Case` and `Dataset` types, which assign each scan its label, patient and role, and patient ID inference."""

import random
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path, PurePosixPath
from typing import Any

from dcclnet_core.errors import InputError
from dcclnet_core.messages import Message
from dcclnet_core.schemas.dataset_options import FourthAxis, LabelOptions, MissingStructures, Modality, ScanHeader
from dcclnet_core.schemas.events import Finding
from dcclnet_core.schemas.filenames import normalize_name
from dcclnet_core.schemas.label_classes import LabelClass
from dcclnet_core.utils.codec import decode, encode, stored_keys, stored_options
from dcclnet_core.utils.formatting import format_count

MAX_CASE_COUNT = 50_000

_PATIENT_ID_PATTERN = re.compile(
    r"(?!subset|subdir|path|patch|patients)(patient|pat|subject|subj|sub)[ _-]?[a-z]{0,3}\d+", re.IGNORECASE
)
_TIME_POINT_PATTERN = re.compile(r"[ _/-]((frame|visit|ses|slice|phase)[ _-]?\d+|ed|es)(?=$|[ _/-]).*", re.IGNORECASE)


class Role(StrEnum):
    """The split that a case belongs to. The values are stored and documented, including their spelling."""

    LABELED = "labelled"
    UNLABELED = "unlabelled"
    VALIDATION = "validation"
    TEST = "test"
    IGNORED = "ignored"

    @property
    def is_training(self) -> bool:
        """Return whether cases with this role are training data, labeled or unlabeled."""
        return self in (Role.LABELED, Role.UNLABELED)


_SPLIT_DIRECTORY_PATTERNS = {
    role: re.compile(pattern, re.IGNORECASE)
    for role, pattern in (
        (Role.VALIDATION, r"(val|valid|validation)(_?set|_?data)?|images_?va"),
        (Role.TEST, r"(test|testing)(_?set|_?data)?|images_?ts"),
        (Role.LABELED, r"(train|training|(un)?labell?ed)(_?set|_?data)?"),
    )
}


@stored_options(ignore_unknown_keys=True)
@stored_keys(
    "scan_header",
    "modality",
    image_path="image",
    frame_number="frame",
    extra_modality_paths="sequences",
    has_stacked_modalities="stacked",
)
@dataclass(frozen=True)
class ScanSource:
    """The files and options that determine how one scan is read."""

    image_path: Path
    """An image file, or any file of a DICOM series."""
    frame_number: int | None = None
    """The frame of a 4D scan, counted from 1."""
    extra_modality_paths: tuple[Path, ...] = ()
    """The files of the input channels after the first, such as further MR sequences."""
    has_stacked_modalities: bool = False
    """Whether the file's fourth axis contains modalities instead of frames."""
    scan_header: ScanHeader | None = None
    modality: Modality | None = None

    def with_options(self, options: LabelOptions) -> "ScanSource":
        """Return a copy with the `scan_header` and `modality` of `options`, where those are set."""
        return replace(
            self, scan_header=options.scan_header or self.scan_header, modality=options.modality or self.modality
        )

    @property
    def file_paths(self) -> tuple[Path, ...]:
        """Return the path of each modality, in channel order."""
        return self.image_path, *self.extra_modality_paths

    @property
    def description(self) -> Message:
        """Return the scan's path and frame for a message, with the path as a parameter."""
        if self.frame_number:
            return Message("frame {frame_number} of {path}", frame_number=self.frame_number, path=self.image_path)
        return Message("{path}", path=self.image_path)

    def __str__(self) -> str:
        return str(self.description)


@stored_options(ignore_unknown_keys=True)
@stored_keys(
    "name",
    "patient",
    "role",
    image_path="image",
    label_path="label",
    frame_number="frame",
    extra_modality_paths="sequences",
    has_stacked_modalities="stacked",
    options="rules",
)
@dataclass(frozen=True)
class Case:
    """One scan with its label, patient and role. The scan's fields have the same meaning as in `ScanSource`."""

    name: str
    image_path: Path
    label_path: Path | None
    """The label file or mask directory. Always None for an unlabeled case, so that no label can leak into training."""
    patient: str
    role: Role
    frame_number: int | None = None
    extra_modality_paths: tuple[Path, ...] = ()
    has_stacked_modalities: bool = False
    options: LabelOptions = field(default_factory=LabelOptions)

    @property
    def source(self) -> ScanSource:
        """Return the description of the scan alone."""
        return ScanSource(
            self.image_path, self.frame_number, self.extra_modality_paths, self.has_stacked_modalities
        ).with_options(self.options)

    def with_source(self, source: ScanSource) -> "Case":
        """Return a copy whose scan is `source`. Options that the case has set take precedence over the source's."""
        options = self.options.with_overrides(encode(source.with_options(self.options)))
        return replace(
            self,
            image_path=source.image_path,
            frame_number=source.frame_number,
            extra_modality_paths=source.extra_modality_paths,
            has_stacked_modalities=source.has_stacked_modalities,
            options=options,
        )


@stored_options(required_keys=("classes", "missing_structures", "findings"), ignore_unknown_keys=True)
@stored_keys("cases", "classes", "missing_structures", "findings", "fourth_axis")
@dataclass(frozen=True)
class Dataset:
    """A list of cases, with the options that apply to all of them."""

    cases: tuple[Case, ...]
    classes: tuple[LabelClass, ...] = ()
    """The classes that the user declared."""
    missing_structures: MissingStructures | None = None
    """The interpretation of a labeled scan that lacks a class."""
    findings: tuple[Finding, ...] = ()
    """The findings of dataset discovery."""
    fourth_axis: FourthAxis | None = None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Dataset":
        """Decode `stored` and clear `fourth_axis`, which has already been applied to the listed cases."""
        return replace(decode(cls, stored), fourth_axis=None)

    def exclude_role(self, role: Role) -> "Dataset":
        """Return a copy without the cases that have `role`."""
        return replace(self, cases=tuple(case for case in self.cases if case.role is not role))

    def limit_labeled_patients(self, patient_count: int) -> "Dataset":
        """Remove the labels of all but the first labeled patients, in case order.

        Args:
            patient_count: The number of patients that remain labeled.

        Returns:
            A copy in which the other labeled cases are unlabeled.

        Raises:
            InputError: `patient_count` is less than 1.
        """
        if patient_count < 1:
            raise InputError(
                "invalid-option",
                "labeled_patients is {value}. At least one patient must keep their labels.",
                value=patient_count,
            )
        labeled_patients = dict.fromkeys(
            normalize_name(case.patient) for case in self.cases if case.role is Role.LABELED
        )
        unlabeled_patients = set(list(labeled_patients)[patient_count:])
        cases = (
            replace(case, label_path=None, role=Role.UNLABELED)
            if case.role is Role.LABELED and normalize_name(case.patient) in unlabeled_patients
            else case
            for case in self.cases
        )
        return replace(self, cases=tuple(cases))

    def hold_out_patients(self, patient_count: int, seed: int) -> "Dataset":
        """Move a random sample of the labeled patients to the validation split.

        Args:
            patient_count: The number of validation patients to add.
            seed: The seed of the sample.

        Returns:
            A copy in which these patients' labeled cases are validation cases, and their unlabeled cases are ignored.

        Raises:
            InputError: No labeled patient would remain for training.
        """
        labeled_patients = sorted({normalize_name(case.patient) for case in self.cases if case.role is Role.LABELED})
        if patient_count and patient_count >= len(labeled_patients):
            raise InputError(
                "too-few-labeled-patients",
                "Setting 'validation_patients' is {value}, but only {labeled_count} patients are labeled. "
                "Keep at least one for training.",
                value=patient_count,
                labeled_count=len(labeled_patients),
            )
        held_out_patients = set(random.Random(seed).sample(labeled_patients, patient_count))
        cases = (
            replace(case, role=Role.VALIDATION if case.label_path else Role.IGNORED)
            if case.role.is_training and normalize_name(case.patient) in held_out_patients
            else case
            for case in self.cases
        )
        return replace(self, cases=tuple(cases))


def validate_case_count(case_count: int) -> None:
    """Raise `InputError` if `case_count` exceeds `MAX_CASE_COUNT`."""
    if case_count > MAX_CASE_COUNT:
        raise InputError(
            "too-many-cases",
            "There are {case_count:,} scans, over the limit of {max_count:,}. Specify a directory with fewer.",
            case_count=case_count,
            max_count=MAX_CASE_COUNT,
        )


def deduplicate_case_names(cases: Iterable[Case]) -> tuple[Case, ...]:
    """Return `cases` with unique names, by appending ` (2)`, ` (3)` and so on to repeated ones."""
    duplicate_counts: Counter[str] = Counter()
    cases_by_name: dict[str, Case] = {}
    for case in cases:
        name = case.name
        while name in cases_by_name:
            duplicate_counts[case.name] += 1
            name = f"{case.name} ({duplicate_counts[case.name] + 1})"
        cases_by_name[name] = case if name == case.name else replace(case, name=name)
    return tuple(cases_by_name.values())


def format_patient_count(patients: Iterable[str]) -> str:
    """Format the number of distinct IDs in `patients` after normalization, as in `3 patients`."""
    return format_count(len(set(map(normalize_name, patients))), "patient")


def infer_patient_id(name: str, header_patient_id: str = "") -> str:
    """Infer the patient of a case. For example, `patient001_frame12` and `patient001/t1` both give `patient001`.

    Args:
        name: The case name, with `/` between directories.
        header_patient_id: The patient ID in the file's header, or an empty string.

    Returns:
        The first available of: a patient ID in `name`; `header_patient_id`; `name` without a time point suffix such as
        `_visit2` and without split directories; or `name` itself if it has no such suffix.
    """
    for part in reversed(PurePosixPath(name).parts):
        if match := _PATIENT_ID_PATTERN.match(part):
            return match.group()
    if header_patient_id or not _TIME_POINT_PATTERN.search(name):
        return header_patient_id or name
    *directory_names, patient_name = _TIME_POINT_PATTERN.sub("", name).split("/")
    parent_names = [directory for directory in directory_names if not parse_split_directory_name(directory)]
    return "/".join((*parent_names, patient_name))


def parse_split_directory_name(name: str) -> Role | None:
    """Return the split that the directory `name` denotes, or None. Every training directory gives `Role.LABELED`."""
    return next((role for role, pattern in _SPLIT_DIRECTORY_PATTERNS.items() if pattern.fullmatch(name)), None)
