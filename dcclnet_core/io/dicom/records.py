"""The record types that represent a parsed DICOM file and its slices."""

from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from dcclnet_core.errors import InputError

# Real scans compress far less than this. The minimum limit exempts small synthetic volumes, which compress further.
_MAX_COMPRESSION_RATIO = 200
_MIN_DECODED_SIZE_LIMIT = 512 << 20
TRUNCATED_MESSAGE = "it is damaged or truncated"


class CorruptFileError(ValueError):
    """A DICOM file is truncated or inconsistent.

    Args:
        reason: A clause that describes the defect, as the `cause` for `create_corrupt_file_error`.
    """

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class UnsupportedReason(Enum):
    """The reason that an intact file yields no slices. Each value is a noun phrase for such files, and a remedy."""

    NO_IMAGE = "DICOM directories, reports or vendor files, which contain no readable image", ""
    SEGMENTATION = (
        "RTSTRUCT or DICOM SEG files",
        "Slicer imports them in its DICOM module, with the SlicerRT or Quantitative Reporting extension.",
    )
    LOCALIZER = "localizers", ""
    MOSAIC = "Siemens mosaics, which tile several slices in one image", "Convert them to NIfTI with dcm2niix."
    COLOR = "color DICOM images", "Export the original grayscale series."
    NO_GEOMETRY = (
        "DICOM images without a valid ImagePositionPatient, ImageOrientationPatient or PixelSpacing",
        "If Slicer loads them as a volume, check its orientation and save it as NRRD.",
    )
    NO_FRAME_GEOMETRY = (
        "multi-frame DICOM files without a position for each frame",
        "If Slicer loads them as a volume, check its orientation and save it as NRRD.",
    )
    BIT_DEPTH = "DICOM images whose pixels are not integers of 8, 16 or 32 bits", "Convert them to NIfTI or NRRD."


@dataclass(frozen=True)
class Attributes:
    """Decoded attribute values by DICOM keyword. Empty values are omitted, and malformed numbers are stored as text."""

    texts: dict[str, str] = field(default_factory=dict)
    numbers: dict[str, tuple[float, ...]] = field(default_factory=dict)

    def get_text(self, keyword: str) -> str:
        """Return the text value of `keyword`, or an empty string if it is absent."""
        return self.texts.get(keyword, "")

    def get_number(self, *keywords: str) -> float | None:
        """Return the first value of the first of `keywords` that is present, or None if all are absent."""
        for keyword in keywords:
            if keyword in self.numbers:
                return self.numbers[keyword][0]
        return None

    def __or__(self, overrides: "Attributes") -> "Attributes":
        return Attributes(self.texts | overrides.texts, self.numbers | overrides.numbers)


@dataclass(frozen=True, eq=False)
class ImageFile:
    """A file with pixel data, and its top-level attributes."""

    path: Path
    attributes: Attributes
    transfer_syntax: str
    pixel_offset: int
    """The byte offset of the value of PixelData in the stream that `parser.open_dataset` returns."""
    is_encapsulated: bool
    stored_bytes: int
    """The size of the file."""
    size: tuple[int, int]
    """The numbers of columns and rows."""
    frame_count: int
    bits_allocated: int
    bits_stored: int
    is_signed: bool

    @property
    def frame_bytes(self) -> int:
        """The decoded size of one frame."""
        return self.size[0] * self.size[1] * self.bits_allocated // 8


@dataclass(frozen=True, eq=False)
class Slice:
    """One 2D image: a single-frame file, or one frame of a multi-frame file."""

    file: ImageFile
    index: int
    """The 0-based frame index within the file."""
    attributes: Attributes
    """The attributes of the file, overridden by the frame's functional groups."""

    @property
    def path(self) -> Path:
        """The file that contains the slice."""
        return self.file.path

    @property
    def origin(self) -> tuple[float, ...]:
        """The center of the first pixel, in LPS millimeters."""
        return self.attributes.numbers["ImagePositionPatient"]

    @property
    def orientation(self) -> tuple[float, ...]:
        """The three direction cosines of a row, followed by those of a column."""
        return self.attributes.numbers["ImageOrientationPatient"]

    @property
    def pixel_spacing(self) -> tuple[float, ...]:
        """The pixel size along x and y, in millimeters. DICOM stores them in the opposite order."""
        return tuple(map(abs, self.attributes.numbers["PixelSpacing"][::-1]))

    @property
    def thickness(self) -> float | None:
        """SliceThickness or else SpacingBetweenSlices, in millimeters. None if both are absent or zero."""
        values = map(self.attributes.get_number, ("SliceThickness", "SpacingBetweenSlices"))
        return next((abs(value) for value in values if value), None)

    @property
    def name(self) -> str:
        """The file name and, in a multi-frame file, the image number, for use in messages."""
        return self.path.name if self.file.frame_count == 1 else f"{self.path.name} (image {self.index + 1})"


@dataclass(frozen=True)
class ParsedFile:
    """The result of parsing one file: its slices, or the reason that it has none."""

    attributes: Attributes
    """The top-level attributes, which are incomplete if the file is corrupt."""
    slices: tuple[Slice, ...] = ()
    unsupported_reason: UnsupportedReason | None = None
    corruption_reason: str = ""
    """The `cause` for `create_corrupt_file_error`, or an empty string if the file is intact."""


def compute_decoded_size_limit(stored_bytes: int, min_limit: int = _MIN_DECODED_SIZE_LIMIT) -> int:
    """Return the maximum plausible decoded size of `stored_bytes` of compressed data, at least `min_limit` bytes."""
    return max(min_limit, _MAX_COMPRESSION_RATIO * stored_bytes)


def create_corrupt_file_error(path: Path, cause: str) -> InputError:
    """Return the error for the corrupt DICOM file `path`, whose defect is described by the clause `cause`."""
    return InputError(
        "file-corrupt",
        "{path} cannot be read as DICOM: {cause}. Copy or export it again.",
        path=path,
        cause=cause,
    )
