"""File formats and file name conventions: extensions, and label, channel and frame suffixes."""

import re
import unicodedata
from pathlib import Path

SEGMENTATION_EXTENSION = ".seg.nrrd"
SEQUENCE_EXTENSION = ".seq.nrrd"
SCENE_EXTENSION = ".mrb"
YAML_EXTENSIONS = (".yaml", ".yml")

# Format identifiers. Except for HDF5, they are the names of ITK's image readers.
NIFTI = "NiftiImageIO"
NRRD = "NrrdImageIO"
METAIMAGE = "MetaImageIO"
HDF5 = "HDF5"
SUPPORTED_FORMATS_TEXT = "NIfTI, NRRD, MHA/MHD or HDF5"
SUPPORTED_SCANS_MESSAGE = (
    f"Scans are DICOM series, or {SUPPORTED_FORMATS_TEXT} files that are not named or filed as labels."
)

_FORMAT_BY_EXTENSION = {
    ".nii.gz": NIFTI,
    ".nii": NIFTI,
    SEGMENTATION_EXTENSION: NRRD,
    SEQUENCE_EXTENSION: NRRD,
    ".nrrd": NRRD,
    ".nhdr": NRRD,
    ".mha": METAIMAGE,
    ".mhd": METAIMAGE,
    ".h5": HDF5,
    ".hdf5": HDF5,
}
IMAGE_EXTENSIONS = tuple(_FORMAT_BY_EXTENSION)
_LABEL_SUFFIX = re.compile(r"(^|[ _.-])(gt|seg|segmentations?|labels?|labelmap|masks?)$", re.IGNORECASE)
_SCAN_SUFFIX = re.compile(r"(^|[ _.-])(image|img|imaging|scan|volume|dicom)$", re.IGNORECASE)
_FRAME_SUFFIX = re.compile(r"(.*?)[ _.-]?frame[ _-]?(\d+)")
_CHANNEL_SUFFIX = re.compile(r"_(00[0-9][0-9])$")


def get_extension(path: Path) -> str:
    """Return the image extension of `path` in lower case, such as `.nii.gz`, or an empty string if it has none."""
    return next((extension for extension in _FORMAT_BY_EXTENSION if path.name.lower().endswith(extension)), "")


def get_file_format(path: Path) -> str | None:
    """Return the format identifier for the extension of `path`, or None for any other file, including DICOM."""
    return _FORMAT_BY_EXTENSION.get(get_extension(path))


def get_stem(path: Path) -> str:
    """Return the file name of `path` without its image extension."""
    return path.name[: len(path.name) - len(get_extension(path))]


def has_label_suffix(path: Path) -> bool:
    """Return whether `path` is a `.seg.nrrd` file, or has a stem that ends in a suffix such as `_gt` or `_mask`."""
    return get_extension(path) == SEGMENTATION_EXTENSION or bool(_LABEL_SUFFIX.search(get_stem(path)))


def get_structure_name(mask_path: Path) -> str:
    """Return the structure that `mask_path` names: `liver` for both `liver.nii.gz` and `liver_mask.nii.gz`."""
    return _LABEL_SUFFIX.sub("", get_stem(mask_path)).strip() or get_stem(mask_path)


def parse_channel_index(path: Path) -> int | None:
    """Return the index in the nnU-Net channel suffix of `path`, such as `_0001`, or None if it has none."""
    match = _CHANNEL_SUFFIX.search(get_stem(path))
    return int(match[1]) if match else None


def remove_channel_suffix(path: Path) -> Path:
    """Return `path` without its nnU-Net channel suffix."""
    return path.with_name(_CHANNEL_SUFFIX.sub("", get_stem(path)) + get_extension(path))


def split_frame_suffix(name: str) -> tuple[str, int | None]:
    """Split a `name` such as `case_frame12` into `case` and 12. The number is None if there is no frame suffix."""
    match = _FRAME_SUFFIX.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, None)


def append_frame_suffix(name: str, frame_number: int | None) -> str:
    """Return `name` with a suffix such as `_frame03`, or unchanged if `frame_number` is None."""
    return f"{name}_frame{frame_number:02}" if frame_number else name


def remove_frame_suffix(name: str, frame_number: int | None) -> str:
    """Return `name` without the suffix that `append_frame_suffix` adds for `frame_number`."""
    return name.removesuffix(append_frame_suffix("", frame_number))


def normalize_name(name: str) -> str:
    """Return `name` in a form for comparison: Unicode NFC, stripped of outer whitespace, and case-folded."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def get_pairing_key(path: Path) -> str:
    """Return the normalized stem of `path` without a scan or label suffix, which a scan and its label share."""
    return _SCAN_SUFFIX.sub("", _LABEL_SUFFIX.sub("", normalize_name(get_stem(path))))
