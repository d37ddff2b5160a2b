"""Volumetry: measure the volume of each class in label files, in milliliters."""

import csv
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from dcclnet_core.data.discovery.external_metadata import find_label_convention
from dcclnet_core.data.discovery.loader import StrPath, to_absolute_path, to_absolute_paths
from dcclnet_core.data.discovery.mask_directories import list_label_files
from dcclnet_core.data.draft_detection import is_unedited_draft
from dcclnet_core.errors import InputError, translate_exceptions
from dcclnet_core.evaluation.pairing import select_label_files
from dcclnet_core.io.image_reader import count_frames, read_header
from dcclnet_core.io.label_reader import read_labels
from dcclnet_core.messages import Message, join_messages, render_message
from dcclnet_core.schemas.dataset_options import LabelOptions, validate_dataset_options
from dcclnet_core.schemas.filenames import append_frame_suffix, normalize_name
from dcclnet_core.schemas.label_classes import LabelClass, collect_classes, get_class_indices
from dcclnet_core.storage.file_index import DiscoveredFile, list_files, list_label_paths
from dcclnet_core.storage.output_manifest import OutputManifest
from dcclnet_core.utils.codec import stored_keys
from dcclnet_core.utils.formatting import format_table, format_truncated_list, write_csv
from dcclnet_core.utils.parallel import map_in_parallel

DRAFT_NOTE = "A model's draft, unedited and not checked."
ACCEPTED_DRAFT_NOTE = "A model's draft, accepted unedited."
EDITED_RESULT_NOTE = "A model's result, edited."
_DEFAULT_HEADER_HINT = "If that is correct, use --scan-header stated."
_MAX_LISTED_UNSUPPORTED_FILES = 50  # A DICOM series has one file per slice.
_MIN_THREE_DECIMAL_VOLUME_ML = 0.05  # Below this, rounding to three decimals can change a volume by more than 1%.
_MAX_CSV_HEADER_LENGTH = 65_536


@stored_keys("name", "path", "note", "classes", "kind", frame_number="frame", label_options="rules", scan_path="scan")
@dataclass(frozen=True)
class MeasurementInput:
    """A label file, or one frame of it, to measure."""

    name: str
    path: Path
    frame_number: int | None = None
    label_options: LabelOptions = field(default_factory=LabelOptions)
    note: str = ""
    classes: tuple[LabelClass, ...] = ()
    """The classes that name the file's unnamed label values."""
    scan_path: Path | None = None
    """If given, the label is resampled to this scan's grid before it is measured, as it is for training."""
    kind: Literal["label", "result"] | None = None
    """`label` if the user has accepted the file as a label, `result` if it is a model's output, and None if unknown."""


@dataclass(frozen=True)
class CaseVolumes:
    """The volumes of one label file or frame, which form one row of the table."""

    case_name: str
    volumes_ml: dict[str, float | None]
    """The volume of each class, by name. It is None if it cannot be determined, and `note` then gives the reason."""
    note: str
    is_unedited_draft: bool = False
    is_skipped: bool = False
    """Whether the file was not measured. If so, `volumes_ml` is empty and `note` gives the reason."""
    has_unconfirmed_header: bool = False
    """Whether the file has a default header, and can be measured with `scan_header="stated"`."""

    @classmethod
    def from_skip_reason(cls, case_name: str, reason: str) -> "CaseVolumes":
        """Create a row for `case_name` that has no volumes, and has `reason` in its note."""
        return cls(case_name, {}, Message("Left out: {reason}", reason=reason), is_skipped=True)


@dataclass(frozen=True)
class VolumetryResult:
    """The table of volumes that `measure` returns."""

    cases: tuple[CaseVolumes, ...]
    notes: tuple[str, ...] = ()
    """Messages that list the files that were not treated as labels."""

    @property
    def left_out(self) -> list[CaseVolumes]:
        """The rows of the files that were skipped."""
        return [case for case in self.cases if case.is_skipped]

    @property
    def table(self) -> tuple[list[str], list[list[str | float | None]]]:
        """The header and the rows. A cell is None if the file lacks the class or its volume cannot be determined."""
        class_names = {normalize_name(name): name for case in self.cases for name in case.volumes_ml}
        rows: list[list[str | float | None]] = []
        for case in self.cases:
            volumes_ml = {normalize_name(name): _round_volume(volume) for name, volume in case.volumes_ml.items()}
            rows.append([case.case_name, *(volumes_ml.get(key) for key in class_names), case.note])
        return ["Case", *(f"{name} (ml)" for name in class_names.values()), "Note"], rows

    def write_csv(self, path: StrPath) -> None:
        """Write the table as a CSV file.

        Args:
            path: A new file, or an earlier table of volumes to replace.

        Raises:
            InputError: `path` exists and is not a table of volumes.
        """
        csv_path = to_absolute_path(path)
        if csv_path.exists() and not _is_volume_table(csv_path):
            raise InputError(
                "output-exists", "{path} exists and is not a table of volumes. Specify another path.", path=csv_path
            )
        write_csv(csv_path, *self.table)

    def __str__(self) -> str:
        header, rows = self.table
        table = format_table(header, [["-" if cell is None else str(cell) for cell in row] for row in rows])
        return "\n".join((table, *(f"Note: {note}" for note in self.notes)))


def measure(
    labels: StrPath | Iterable[StrPath],
    *,
    scan_header: Literal["stated"] | None = None,
    ignore_label: int | None = None,
) -> VolumetryResult:
    """Compute the volume of each class in label files, in milliliters.

    Args:
        labels: Label files, results of `segment`, or directories of them.
        scan_header: `stated` confirms that a default header (1 mm voxels at the origin) is correct.
        ignore_label: The value of unannotated voxels. A label that contains it gets no volume.

    Returns:
        One row per file, or per frame of a 4D file. The row of an unreadable file gives the cause.

    Raises:
        InputError: An option is invalid, or no file can be read as a label.
        EngineError: Memory is exhausted.
    """
    if scan_header not in (None, "stated"):
        raise InputError(
            "invalid-option",
            "scan_header cannot be '{value}' for measure. Use 'stated', or omit it.",
            value=scan_header,
        )
    overrides = {"scan_header": scan_header, "ignore_label": ignore_label}
    validate_dataset_options(overrides)
    with translate_exceptions():
        input_paths = to_absolute_paths(labels)
        manifest = OutputManifest()
        entries: list[MeasurementInput | CaseVolumes] = []
        scan_paths = []
        unsupported_paths = []
        for path in input_paths:
            try:
                files = list_label_files(path)
            except InputError as error:
                entries.append(CaseVolumes.from_skip_reason(path.name, error.message))
                continue
            label_files = set(select_label_files(files))
            unsupported_paths += list_files(path).skipped_paths
            for file in files:
                # A result of `segment` is named like its scan, so only the manifest identifies it as a label.
                if file in label_files or manifest.get_classes(file.path):
                    entries += _create_measurement_inputs(file, overrides, manifest)
                else:
                    scan_paths.append(file.path)
        if not entries:
            raise InputError(
                "no-labels",
                "No labels were found in {paths}. Specify label maps or .seg.nrrd files.",
                paths=format_truncated_list(input_paths),
            )
        result = measure_volumes(entries)
        if len(result.left_out) == len(entries):
            unique_notes = dict.fromkeys(case.note for case in result.left_out)
            raise InputError("no-readable-labels", join_messages("\n", unique_notes))
        notes = []
        if scan_paths:
            listing = format_truncated_list(scan_paths, len(scan_paths))
            notes.append(
                f"Left out as scans, since other files are named as labels: {listing}. To measure one, pass its path."
            )
        if unsupported_paths:
            listing = format_truncated_list(unsupported_paths, _MAX_LISTED_UNSUPPORTED_FILES)
            notes.append(f"Left out, as not in a label format: {listing}.")
        return replace(result, notes=tuple(notes))


def measure_volumes(
    entries: Sequence[MeasurementInput | CaseVolumes], header_hint: str = _DEFAULT_HEADER_HINT
) -> VolumetryResult:
    """Measure label files in parallel.

    Args:
        entries: The files to measure. An entry that is already a `CaseVolumes` is passed through.
        header_hint: The sentence that tells the user how to confirm a default header.

    Returns:
        One row per entry, in the same order. An unreadable file gives a skipped row.
    """

    def measure_entry(entry: MeasurementInput | CaseVolumes) -> CaseVolumes:
        if isinstance(entry, CaseVolumes):
            return entry
        try:
            return _measure_label(entry, header_hint)
        except InputError as error:
            return CaseVolumes.from_skip_reason(entry.name, error.message)

    return VolumetryResult(tuple(map_in_parallel(measure_entry, entries)))


def _create_measurement_inputs(
    file: DiscoveredFile, overrides: Mapping[str, object], manifest: OutputManifest
) -> Iterator[MeasurementInput]:
    frame_count = count_frames(file.path, "label")
    convention = find_label_convention(file.path, manifest)
    options = convention.options.with_overrides(overrides)
    frame_numbers = range(1, frame_count + 1) if frame_count > 1 else [None]
    for frame_number in frame_numbers:
        name = append_frame_suffix(file.name, frame_number)
        yield MeasurementInput(name, file.path, frame_number, options, classes=convention.classes)


def _measure_label(entry: MeasurementInput, header_hint: str) -> CaseVolumes:
    labels = read_labels(entry.path, entry.frame_number, entry.label_options)
    notes = [entry.note]
    is_draft = is_unedited_draft(entry.path, entry.frame_number)
    is_accepted = entry.kind == "label" or any(segment.accepted_tag for segment in labels.segments)
    if is_draft:
        notes.append(ACCEPTED_DRAFT_NOTE if is_accepted else DRAFT_NOTE)
    elif entry.kind == "result":
        notes.append(EDITED_RESULT_NOTE)
    first_label_path = list_label_paths(entry.path)[0]
    warnings = _shorten_warnings(read_header(first_label_path, "label").warnings, first_label_path, "The file")
    if entry.scan_path:
        scan_header = read_header(entry.scan_path, "image")
        labels = labels.resample_to_grid(scan_header.grid, entry.scan_path, entry.label_options)
        warnings += _shorten_warnings(scan_header.warnings, entry.scan_path, "The scan")
    if is_accepted or not is_draft:  # A model's output has no unannotated slices.
        labels = labels.mark_unannotated_slices(entry.label_options.with_default_empty_slices())
    classes = collect_classes(labels.segments, entry.classes)
    class_indices = np.array(get_class_indices(labels.segments, classes), int)
    voxel_counts = np.bincount(class_indices, labels.voxel_counts, len(classes) + 1)[1:].tolist()

    grid = replace(labels.grid, scan_header=entry.label_options.scan_header)
    lacks_spacing = any(voxel_counts) and not grid.has_spacing
    has_unconfirmed_header = lacks_spacing and grid.has_geometry
    is_partially_annotated = bool(labels.sparse_annotation) or labels.has_ignored_voxels
    if is_partially_annotated:
        notes.append("Sparsely annotated.")
    if has_unconfirmed_header:
        notes.append(
            Message("Its header is the default, 1 mm voxels at the origin, and may be lost. {hint}", hint=header_hint)
        )
    elif lacks_spacing:
        notes.append("It has no voxel size.")
    elif grid.has_spacing and grid.has_default_geometry:
        notes.append("Its default header, 1 mm voxels at the origin, is taken as stated.")
    if labels.has_overlaps:
        notes.append("Where segments overlap, only the smaller counts.")
    volumes_ml = {
        label_class.display_name: None if is_partially_annotated or lacks_spacing else count * grid.voxel_volume_ml
        for label_class, count in zip(classes, voxel_counts, strict=True)
    }
    note = join_messages(" ", filter(None, (*notes, *warnings)))
    return CaseVolumes(entry.name, volumes_ml, note, is_draft, has_unconfirmed_header=has_unconfirmed_header)


def _round_volume(volume_ml: float | None) -> float | None:
    """Round to three decimals, or to four significant digits if the volume is small."""
    if volume_ml is None:
        return None
    return round(volume_ml, 3) if volume_ml >= _MIN_THREE_DECIMAL_VOLUME_ML else float(f"{volume_ml:.4g}")


def _shorten_warnings(warnings: Iterable[tuple[str, str]], path: Path, subject: str) -> list[str]:
    """Render a reader's warnings with `subject` instead of `path`, and without their last sentence, the remedy."""
    short_warnings = []
    for _, message in warnings:
        text = render_message(message, hints={}, display_names={path: subject})
        cause = text.rsplit(". ", 1)[0].rstrip(".")
        short_warnings.append(f"{cause}.")
    return short_warnings


def _is_volume_table(path: Path) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        header = next(csv.reader([file.readline(_MAX_CSV_HEADER_LENGTH)]))
    return [column for column in header if not column.endswith(" (ml)")] == ["Case", "Note"]
