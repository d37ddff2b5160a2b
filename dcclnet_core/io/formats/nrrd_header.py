"""Parse a NRRD header, and locate the voxel data that it describes."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dcclnet_core.io.formats.voxel_stream import Compression, VoxelStream
from dcclnet_core.io.read_errors import UnreadableFileError

_COMPRESSIONS: dict[str, Compression] = {"gzip": "gzip", "gz": "gzip", "bzip2": "bzip2", "bz2": "bzip2"}
_TEXT_ENCODINGS = ("ascii", "text", "txt")
_FIELD_LINE_PATTERN = re.compile(r"(.*?):([ =])(.*)")


@dataclass(frozen=True)
class NrrdHeader:
    """The fields and key-value pairs of a `.nrrd` or `.nhdr` header."""

    path: Path
    fields: dict[str, str]
    """The standard fields, by lowercase name without spaces, since NRRD allows both `byte skip` and `byteskip`."""
    key_values: dict[str, str]
    """The custom `key:=value` pairs."""
    data_file_names: tuple[str, ...]
    """The lines after `data file: LIST`."""
    byte_count: int
    """The size of the header, including the blank line that ends it."""

    @classmethod
    def from_file(cls, path: Path) -> "NrrdHeader":
        """Parse the header of a file.

        Args:
            path: A `.nrrd` or `.nhdr` file.

        Returns:
            The header, with its values as text.

        Raises:
            UnreadableFileError: The file does not start with the NRRD signature.
        """
        fields: dict[str, str] = {}
        key_values = {}
        listed_files = []
        with path.open("rb") as file:
            if not file.readline(80).startswith(b"NRRD"):
                raise UnreadableFileError(
                    "invalid-header", "it does not start with a NRRD header. Check its extension, or export it again."
                )
            while line := file.readline().rstrip(b"\r\n"):
                if fields.get("datafile", "").startswith("LIST"):
                    listed_files.append(decode_header_text(line))
                elif not line.startswith(b"#") and (match := _FIELD_LINE_PATTERN.fullmatch(decode_header_text(line))):
                    name, separator, value = match.groups()
                    if separator == "=":
                        key_values[name] = value
                    else:
                        fields[name.replace(" ", "").lower()] = value.strip()
            return cls(path, fields, key_values, tuple(listed_files), file.tell())

    @property
    def sizes(self) -> list[int]:
        """The number of samples along each axis, fastest axis first."""
        return [int(size) for size in self.fields["sizes"].split()]

    @property
    def kinds(self) -> list[str]:
        """The lowercase kind of each axis, or an empty list if `kinds` is absent."""
        return self.fields.get("kinds", "").lower().split()

    @property
    def compression(self) -> Compression | None:
        """The compression of the voxel data, or None if it is uncompressed."""
        return _COMPRESSIONS.get(self.fields["encoding"].lower())

    @property
    def time_axis_index(self) -> int | None:
        """The index of a time axis in a 4D file, if ITK would reject it or read it as x, y or z. Otherwise None."""
        if len(self.kinds) != 4 or self.kinds.count("time") != 1:
            return None
        index = self.kinds.index("time")
        directions = self.parse_vectors("spacedirections")
        if directions:
            return index if len(directions) == 3 else None
        return index if index < 3 else None

    def parse_vectors(self, field: str) -> list[list[float]]:
        """Return the vectors in `field`, such as `spacedirections`, without `none` entries or their NaN equivalents."""
        vectors = re.findall(r"\((.*?)\)", self.fields.get(field, ""))
        return [[float(number) for number in vector.split(",")] for vector in vectors if "nan" not in vector.lower()]

    def parse_strings(self, field: str) -> list[str]:
        """Return the quoted strings in `field`, such as `spaceunits`."""
        return re.findall(r'"((?:\\.|[^"\\])*)"', self.fields.get(field, ""))

    def create_list_axis_header(self) -> bytes:
        """Return a copy of the header, without voxels, whose time axis has the kind `list`, which ITK accepts."""
        with self.path.open("rb") as file:
            lines = file.read(self.byte_count).splitlines()
        kinds = " ".join("list" if kind == "time" else kind for kind in self.kinds)
        header_lines = [line for line in lines[: len(lines) - len(self.data_file_names)] if line]
        header_lines = [
            line for line in header_lines if not re.match(rb"(?i)(kinds|data ?file|(line|byte) ?skip): ", line)
        ]
        return b"\n".join([*header_lines, f"kinds: {kinds}".encode(), b"", b""])

    def find_streams(self, item_size: int) -> Iterator[VoxelStream]:
        """Yield the stream of each data file, for values of `item_size` bytes."""
        encoding = self.fields["encoding"].lower()
        if encoding in _TEXT_ENCODINGS:
            bytes_per_value = 1  # a lower bound
        elif encoding == "hex":
            bytes_per_value = 2 * item_size
        else:
            bytes_per_value = item_size
        file_count, paths = self._find_data_files()
        byte_count = math.prod(self.sizes) * bytes_per_value // file_count + max(self._get_skip("byteskip"), 0)
        for path in paths:
            offset = 0 if "datafile" in self.fields else self.byte_count
            if (line_count := self._get_skip("lineskip")) and path.is_file():
                with path.open("rb") as file:
                    file.seek(offset)
                    offset += sum(map(len, islice(file, line_count)))
            yield VoxelStream(path, offset, byte_count, self.compression)

    def read_voxels(self, dtype: np.dtype) -> NDArray:
        """Decode binary voxel data without ITK.

        Args:
            dtype: The type of the values, in native byte order.

        Returns:
            The voxels in ITK's array order, in which any non-spatial axis is last.

        Raises:
            UnreadableFileError: The data is truncated or encoded as text, or `byte skip` is invalid for its encoding.
        """
        if not (self.compression or self.fields["encoding"].lower() == "raw"):
            raise UnreadableFileError(
                "unsupported-encoding",
                "it has both an axis of kind 'time' and a text encoding. Save it as raw or gzip.",
            )
        stored_dtype = dtype.newbyteorder(">" if self.fields.get("endian", "").lower() == "big" else "<")
        byte_skip = self._get_skip("byteskip")
        if byte_skip < 0 and self.compression:
            raise UnreadableFileError(
                "invalid-header", "its `byte skip` of -1 is valid only with raw encoding. Export it again."
            )
        parts = []
        for stream in self.find_streams(dtype.itemsize):
            content = stream.read_bytes() if byte_skip >= 0 else stream.path.read_bytes()[-stream.byte_count :]
            parts.append(np.frombuffer(content, stored_dtype, offset=max(byte_skip, 0)))
        voxels = np.concatenate(parts, dtype=dtype).reshape(self.sizes[::-1])
        domain_kinds = ["domain", "space", "???", "none"]
        if self.time_axis_index is None:
            domain_kinds.append("time")
        non_spatial_axes = [-1 - index for index, kind in enumerate(self.kinds) if kind not in domain_kinds]
        return np.ascontiguousarray(np.moveaxis(voxels, non_spatial_axes[0], -1)) if non_spatial_axes else voxels

    def _get_skip(self, field: str) -> int:
        return int(self.fields.get(field, 0))

    def _find_data_files(self) -> tuple[int, Iterator[Path]]:
        """Return the number of data files, and their paths."""
        name = self.fields.get("datafile", self.path.name)
        directory = self.path.parent
        if self.data_file_names:
            return len(self.data_file_names), (directory / file_name for file_name in self.data_file_names)
        if match := re.fullmatch(r"(\S*%\d*d\S*)\s+(-?\d+)\s+(-?\d+)\s+(-?\d+)(?:\s+\d+)?", name):
            first_number, last_number, step = map(int, match.groups()[1:])
            numbers = range(first_number, last_number + (1 if step > 0 else -1), step)
            return len(numbers), (directory / (match[1] % number) for number in numbers)
        return 1, iter([directory / name])


def decode_header_text(encoded: bytes) -> str:
    """Return `encoded` decoded as UTF-8 or, if that fails, as Latin-1, the most likely alternative."""
    try:
        return encoded.decode()
    except UnicodeDecodeError:
        return encoded.decode("latin-1")
