"""A DICOM series as a 3D or 4D volume: its grid, frames, warnings and voxels."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from numpy.typing import NDArray

from dcclnet_core.errors import InputError
from dcclnet_core.geometry.grid import Grid
from dcclnet_core.io.dicom import completeness, geometry
from dcclnet_core.io.dicom.frame_order import order_frames
from dcclnet_core.io.dicom.pixels import read_slices
from dcclnet_core.io.dicom.records import compute_decoded_size_limit, create_corrupt_file_error
from dcclnet_core.io.dicom.stacks import Stack
from dcclnet_core.io.read_errors import ReaderWarnings
from dcclnet_core.messages import Message

_PLACEHOLDER_ID_PATTERN = re.compile(r"anon(ym\w*)?|unknown|none|patient|0*|x+", re.IGNORECASE)
_MAX_DISPLAY_NAME_LENGTH = 60


@dataclass(frozen=True, eq=False)
class DicomSeries:
    """One stack of parallel DICOM slices, with one or more frames.

    The series is validated lazily: `frame_count`, `grid`, `warnings` and `read_frame` raise an `InputError` if it is
    incomplete or inconsistent.
    """

    slices: Stack
    corrupt_files: Mapping[Path, str] = field(default_factory=dict)
    """The cause for each unreadable file that may belong to the series. One at either end would leave no gap."""
    instance_numbers: frozenset[int] = frozenset()
    """The instance numbers of all intact files with the same series UID."""
    grouping_warnings: ReaderWarnings = ()

    @property
    def path(self) -> Path:
        """The first file, which identifies the series."""
        return self.slices[0].path

    @cached_property
    def file_paths(self) -> tuple[Path, ...]:
        """The distinct files of the series, in order of name."""
        return tuple(dict.fromkeys(image_slice.path for image_slice in self.slices))

    @property
    def patient(self) -> str:
        """The PatientID, or an empty string if it is absent or an anonymization placeholder."""
        patient_id = self.slices[0].attributes.get_text("PatientID")
        return "" if _PLACEHOLDER_ID_PATTERN.fullmatch(patient_id) else patient_id

    @property
    def modality(self) -> str | None:
        """The DICOM Modality code, such as `CT`, or None if it is absent."""
        return self.slices[0].attributes.get_text("Modality") or None

    @property
    def display_name(self) -> str:
        """The series number and description in a form that is valid in a file name, such as `series3_t2_tse`."""
        number, description = map(self.slices[0].attributes.get_text, ("SeriesNumber", "SeriesDescription"))
        return re.sub(r"\W+", "_", f"series{number} {description}").strip("_")[:_MAX_DISPLAY_NAME_LENGTH]

    @cached_property
    def position_count(self) -> int:
        """The number of distinct slice positions."""
        return len(geometry.group_by_position(self.slices))

    @property
    def frame_count(self) -> int:
        """The number of images at each slice position."""
        return len(self._positions[0])

    @cached_property
    def grid(self) -> Grid:
        """The grid that all frames share."""
        return geometry.compute_grid(self._positions, self._description)

    @cached_property
    def warnings(self) -> ReaderWarnings:
        """A finding code and a message for each problem that does not prevent reading."""
        positions, uses_instance_numbers = self._frame_order
        messages = {}
        if evidence := "; ".join(completeness.find_missing_image_evidence(positions, self.instance_numbers)):
            messages["dicom-incomplete"] = Message(
                "{series} may be incomplete: {evidence}. Unless it was trimmed on purpose, copy or export it again.",
                series=self._description,
                evidence=evidence,
            )
        if uses_instance_numbers:
            messages["dicom-frame-order"] = Message(
                "{series} has frames with the same time, b-value and echo. They follow the regular pattern of the "
                "instance numbers: check that each frame is one volume.",
                series=self._description,
            )
        if len(positions) == 1 and not self.slices[0].thickness:
            messages["dicom-thickness"] = Message(
                "{series} is one slice without a SliceThickness, so its volumes are per millimeter of thickness.",
                series=self._description,
            )
        return *self.grouping_warnings, *messages.items()

    def read_frame(self, frame_index: int) -> NDArray:
        """Read the voxels of one frame.

        Args:
            frame_index: The 0-based frame.

        Returns:
            The rescaled values, as [Z, Y, X].

        Raises:
            InputError: The series is incomplete, or a file cannot be decoded.
        """
        return read_slices([group[frame_index] for group in self._positions])

    @property
    def _description(self) -> Message:
        return Message("The DICOM series of {path}", path=self.path)

    @property
    def _positions(self) -> geometry.SlicesByPosition:
        return self._frame_order[0]

    @cached_property
    def _frame_order(self) -> tuple[geometry.SlicesByPosition, bool]:
        """The validated slices in frame order, and whether instance numbers were needed to order them."""
        if self.corrupt_files:
            path, cause = next(iter(self.corrupt_files.items()))
            raise InputError(
                "file-corrupt",
                "{series} may be incomplete. {cause}",
                series=self._description,
                cause=create_corrupt_file_error(path, cause),
            )
        completeness.require_complete_concatenations(self.slices, self._description)
        self._require_plausible_size()
        return order_frames(geometry.group_by_position(self.slices), self._description)

    def _require_plausible_size(self) -> None:
        stored_bytes = sum(file.stored_bytes for file in {image_slice.file for image_slice in self.slices})
        decoded_bytes = sum(image_slice.file.frame_bytes for image_slice in self.slices)
        if decoded_bytes > compute_decoded_size_limit(stored_bytes):
            raise InputError(
                "compression-limit-exceeded",
                "{series} declares {decoded_bytes:,} bytes of voxels in {stored_bytes:,} bytes of files, which is an "
                "implausible compression ratio. Export it again, uncompressed.",
                decoded_bytes=decoded_bytes,
                stored_bytes=stored_bytes,
                series=self._description,
            )
