"""Parse a MetaImage header, and locate the voxel data that it describes."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dcclnet_core.geometry.grid import Grid
from dcclnet_core.io.formats.length_units import convert_to_millimeters
from dcclnet_core.io.formats.nrrd_header import decode_header_text
from dcclnet_core.io.formats.voxel_stream import VoxelStream
from dcclnet_core.io.read_errors import ReaderWarnings, UnreadableFileError

_DIRECTION_KEYS = {"TransformMatrix", "Orientation", "Rotation"}


@dataclass(frozen=True)
class MetaImageHeader:
    """The fields of a `.mha` or `.mhd` header."""

    path: Path
    fields: dict[str, str]
    byte_count: int
    """The size of the header, up to and including the `ElementDataFile` line."""

    @classmethod
    def from_file(cls, path: Path) -> "MetaImageHeader":
        """Parse the header of a file.

        Args:
            path: A `.mha` or `.mhd` file.

        Returns:
            The header, with its values as text.

        Raises:
            UnreadableFileError: The header has no `ElementDataFile` field.
        """
        fields = {}
        with path.open("rb") as file:
            while "ElementDataFile" not in fields:  # This is always the last field.
                if not (line := file.readline()):
                    raise UnreadableFileError(
                        "invalid-header",
                        "it has no complete MetaImage header: ElementDataFile is missing. Check its extension, or "
                        "export it again.",
                    )
                key, *value = re.split("[=:]", decode_header_text(line), maxsplit=1)
                fields[key.strip()] = "".join(value).strip()
            return cls(path, fields, file.tell())

    @property
    def length_unit(self) -> str:
        """The value of `DistanceUnits`, or an empty string if it is absent."""
        return self.fields.get("DistanceUnits", "")

    def correct_grid(self, grid: Grid) -> tuple[Grid, ReaderWarnings]:
        """Convert the grid of this file to millimeters, and record whether the header stores a direction.

        Args:
            grid: The grid that ITK read from this header.

        Returns:
            The corrected grid, and a warning if the length unit is unknown.

        Raises:
            UnreadableFileError: The converted voxel size is zero or not finite.
        """
        grid = replace(grid, has_stored_direction=not _DIRECTION_KEYS.isdisjoint(self.fields))
        return convert_to_millimeters(grid, [self.length_unit] * grid.spatial_dims, self.path)

    def find_streams(self, item_size: int) -> Iterator[VoxelStream]:
        """Locate the voxel data.

        Args:
            item_size: The number of bytes per value.

        Yields:
            The stream of each data file, in order.

        Raises:
            UnreadableFileError: `ElementDataFile` names too few files, or has an invalid pattern.
        """
        sizes = [int(float(size)) for size in self.fields["DimSize"].split()][: int(self.fields["NDims"])]
        is_binary = self._get_flag("BinaryData", default=True)
        byte_count = math.prod(sizes) * int(self.fields.get("ElementNumberOfChannels", 1))
        if is_binary:  # As text, each value takes at least one byte.
            byte_count *= item_size
        is_local = self.fields["ElementDataFile"] in ("LOCAL", "Local", "local")
        offset = max(int(self.fields.get("HeaderSize", 0)), 0)
        if is_local:
            offset = offset or self.byte_count
            file_count = 1
            paths: Iterator[Path] = iter([self.path])
        else:
            file_count, paths = self._find_data_files(sizes)
        for path in paths:
            # MetaIO falls back to a compressed copy of a missing data file.
            candidates = (path.with_name(path.name + suffix) for suffix in ("", ".gz", ".Z"))
            data_path = next(filter(Path.is_file, candidates), path)
            if data_path != path or (is_binary and self._get_flag("CompressedData", default=False)):
                stored_byte_count = int(float(self.fields.get("CompressedDataSize", 0)))
                yield VoxelStream(data_path, offset, byte_count // file_count, "zlib", stored_byte_count)
            else:
                yield VoxelStream(path, offset, byte_count // file_count)

    def verify_voxels(self, voxels: NDArray) -> NDArray:
        """Verify compressed voxel data against its checksums, and decode each mismatching stream without ITK.

        ITK 5 ignores decoding errors and returns uninitialized memory, even for a valid file that has no
        `CompressedDataSize`.

        Args:
            voxels: The array that ITK read. It may be modified in place.

        Returns:
            The verified array.

        Raises:
            UnreadableFileError: A stream is truncated.
            zlib.error: A stream is corrupt.
        """
        streams = list(self.find_streams(voxels.itemsize))
        is_big_endian = self._get_flag("ElementByteOrderMSB", default=False)
        is_big_endian = self._get_flag("BinaryDataByteOrderMSB", default=is_big_endian)
        parts = voxels.reshape(len(streams), -1)
        for stream, part in zip(streams, parts, strict=True):
            if stream.compression and not stream.matches_checksum(part):
                part[:] = np.frombuffer(stream.read_bytes(), voxels.dtype.newbyteorder(">" if is_big_endian else "<"))
        return parts.reshape(voxels.shape)

    def _get_flag(self, key: str, *, default: bool) -> bool:
        return self.fields[key].startswith(("T", "t", "1")) if key in self.fields else default

    def _find_data_files(self, sizes: list[int]) -> tuple[int, Iterator[Path]]:
        """Return the number of data files, and their paths."""
        name = self.fields["ElementDataFile"]
        directory = self.path.parent
        if match := re.match(r"LIST\s*(\d*)", name):
            file_dimension = int(match[1] or 0)
            file_count = math.prod(sizes[file_dimension:]) if 0 < file_dimension < len(sizes) else sizes[-1]
            # MetaIO skips a last line that has no line break.
            lines = decode_header_text(self.path.read_bytes()[self.byte_count :]).split("\n")[:-1]
            names = [line.strip() for line in lines]
            _require_file_count(len(names), file_count)
            return file_count, (directory / file_name for file_name in names[:file_count])
        if match := re.fullmatch(r"(.*%.*?)((?:\s+-?\d+){0,3})", name):
            range_values = [int(word) for word in match[2].split()]
            first_number = range_values[0] if range_values else 1
            last_number = range_values[1] if len(range_values) > 1 else first_number + sizes[-1] - 1
            default_step = (last_number - first_number) // sizes[-1] if len(range_values) > 1 else 1
            step = range_values[2] if len(range_values) > 2 else default_step
            if step < 1:  # MetaIO would divide by zero.
                raise UnreadableFileError(
                    "invalid-header",
                    "its ElementDataFile pattern has a step of {step}. Specify a positive step after the last file "
                    "number.",
                    step=step,
                )
            numbers = range(first_number, last_number + 1, step)[: sizes[-1]]
            _require_file_count(len(numbers), sizes[-1])
            return len(numbers), (directory / (match[1] % number) for number in numbers)
        return 1, iter([directory / name])


def _require_file_count(listed_count: int, expected_count: int) -> None:
    if listed_count < expected_count:
        raise UnreadableFileError(
            "invalid-header",
            "its DimSize needs {expected_count} data files, but ElementDataFile names {listed_count}. Correct the "
            "header, and end it with a line break.",
            expected_count=expected_count,
            listed_count=listed_count,
        )
