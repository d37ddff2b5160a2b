"""Extract the geometry header of the file from which Slicer loaded a volume. Only the standard library is imported.

Slicer ignores length units and NIfTI's sform scale. Its working copies therefore embed the header under
`SOURCE_HEADER_KEY`, and `source_geometry` derives their true voxel size from it without the original file.
"""

import base64
import gzip
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from dcclnet_core.schemas import filenames

SOURCE_HEADER_KEY = "DCCLNet_Source"
TRUE_AFFINE_KEY = "DCCLNet_TrueAffine"

_NIFTI_HEADER_BYTES = 348
_NIFTI_TEXT_FIELDS = (4, 32), (148, 252), (328, 344)  # byte ranges, which may name the patient
_NRRD_UNITS_LINE = re.compile(rb"(?i)(space ?)?units: |%b:=" % TRUE_AFFINE_KEY.encode())
_NRRD_GEOMETRY_LINE = re.compile(rb"(?i)NRRD000\d$|(type|dimension|sizes|kinds|endian|encoding|spac[a-z ]+): ")
_METAIMAGE_GEOMETRY_LINE = re.compile(
    rb"(NDims|DimSize|DistanceUnits|Element(Type|Size|Spacing)|Offset|Origin|Position|TransformMatrix|Orientation"
    rb"|Rotation)\b"
)


def read_source_header(path: Path) -> str:
    """Extract the geometry fields of an image header, without any free text.

    Args:
        path: The original image file.

    Returns:
        `FORMAT:BASE64`, or an empty string if the file is unreadable or cannot specify another voxel size than the
        one that Slicer uses.
    """
    readers: dict[str | None, Callable[[Path], bytes]] = {
        filenames.NIFTI: _read_nifti_header,
        filenames.NRRD: _read_nrrd_header,
        filenames.METAIMAGE: _read_metaimage_header,
    }
    file_format = filenames.get_file_format(path)
    if file_format not in readers:
        return ""
    with suppress(OSError, EOFError, zlib.error):
        if header := readers[file_format](path):
            return f"{file_format}:{base64.b64encode(header).decode()}"
    return ""


def _read_nifti_header(path: Path) -> bytes:
    with gzip.open(path) if filenames.get_extension(path) == ".nii.gz" else path.open("rb") as file:
        header = bytearray(file.read(_NIFTI_HEADER_BYTES))
    for start, end in _NIFTI_TEXT_FIELDS:
        header[start:end] = bytes(end - start)
    return bytes(header) + bytes(4)  # states that no extensions follow


def _read_nrrd_header(path: Path) -> bytes:
    with path.open("rb") as file:
        lines = list(iter(lambda: file.readline().rstrip(b"\r\n"), b""))
    if not any(map(_NRRD_UNITS_LINE.match, lines)):
        return b""
    geometry_lines = (line for line in lines if _NRRD_GEOMETRY_LINE.match(line) or _NRRD_UNITS_LINE.match(line))
    return b"\n".join([*geometry_lines, b"", b""])


def _read_metaimage_header(path: Path) -> bytes:
    with path.open("rb") as file:
        lines = takewhile(lambda line: not line.lstrip().startswith(b"ElementDataFile"), file)
        header = b"".join(filter(_METAIMAGE_GEOMETRY_LINE.match, lines))
    return header + b"ElementDataFile = LOCAL\n" if b"DistanceUnits" in header else b""
