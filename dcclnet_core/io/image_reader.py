"""Read a NIfTI, NRRD, MetaImage or HDF5 file, or a DICOM series, into a voxel array and its grid."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Literal, cast

import h5py
import nibabel
import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from dcclnet_core.errors import InputError
from dcclnet_core.geometry.grid import Grid
from dcclnet_core.io.dicom import reader as dicom
from dcclnet_core.io.formats.hdf5_storage import require_allocated_storage
from dcclnet_core.io.formats.itk_headers import create_itk_reader, get_component_type, get_reader_grid
from dcclnet_core.io.formats.metaimage_header import MetaImageHeader
from dcclnet_core.io.formats.nifti_geometry import read_nifti_grid
from dcclnet_core.io.formats.nrrd_geometry import correct_nrrd_grid
from dcclnet_core.io.formats.nrrd_header import NrrdHeader, decode_header_text
from dcclnet_core.io.formats.source_geometry import restore_source_geometry
from dcclnet_core.io.formats.voxel_stream import VoxelStream
from dcclnet_core.io.label_values import replace_nan_background, scale_label
from dcclnet_core.io.read_errors import ReaderWarnings, translate_read_errors
from dcclnet_core.schemas import filenames
from dcclnet_core.schemas.error_hints import ErrorHint
from dcclnet_core.utils.atomic_io import get_change_token

MAX_VOXEL_COUNT = 2_000_000_000
ContentKind = Literal["image", "label"]
"""Whether a file is read as a scan or as a label. It is also the name of the dataset to read from an HDF5 file."""


@dataclass(frozen=True)
class Volume:
    """The voxels of one frame, with the grid and the metadata of their `ImageHeader`."""

    voxels: NDArray
    """As [Z, Y, X], or as [Z, Y, X, layer] for a Slicer segmentation."""
    grid: Grid
    segment_fields: dict[str, str] = field(default_factory=dict)
    extra_modalities: tuple[NDArray, ...] = ()
    """The additional modalities of a scan, such as other MR sequences, on the same grid."""
    modality: str | None = None
    warnings: ReaderWarnings = ()


@dataclass(frozen=True)
class ImageHeader:
    """The validated metadata of an image file or a DICOM series, and a function that loads its voxels."""

    grid: Grid
    frame_count: int
    load_frame: Callable[[int], NDArray]
    """Reads the voxels of the frame with a 0-based index."""
    segment_fields: dict[str, str] = field(default_factory=dict)
    modality: str | None = None
    """The DICOM Modality code, such as `CT`. None for a format that stores none."""
    warnings: ReaderWarnings = ()


def read_header(path: Path, content: ContentKind) -> ImageHeader:
    """Read and validate the header of an image without loading its voxels.

    Args:
        path: An image file, or any file of a DICOM series.
        content: Whether to read it as a scan or as a label. DICOM is supported only for scans.

    Returns:
        The header, whose `load_frame` reads the voxels.

    Raises:
        InputError: The file is missing, unsupported, corrupt, truncated or too large.
    """
    if path.is_symlink() and not path.exists():
        raise InputError(
            "broken-link",
            "{path} is a link to {target}, which does not exist. Restore that file.",
            path=path,
            target=path.readlink(),
        )
    if path.is_dir():
        raise InputError("not-a-file", "{path} is a directory, where a file is needed. Check the path.", path=path)
    if not path.is_file():
        raise InputError("path-not-found", "{path} does not exist. Check the path.", path=path)
    with translate_read_errors(path):
        if content == "image" and dicom.is_dicom(path):
            series = dicom.get_dicom_series(path)
            _require_supported_size(path, (*series.grid.size, series.frame_count))
            return ImageHeader(
                series.grid, series.frame_count, series.read_frame, modality=series.modality, warnings=series.warnings
            )
        file_format = filenames.get_file_format(path)
        if file_format == filenames.HDF5:
            return _open_hdf5(path, content)
        if file_format == filenames.NIFTI:
            return _open_nifti(path, content)
        if file_format:
            return _open_itk(path, content)
    if path.suffix.lower() == filenames.SCENE_EXTENSION:
        raise InputError(
            "slicer-scene", "{path} is a Slicer scene. {hint}", path=path, hint=ErrorHint.IMPORT_SLICER_SCENES
        )
    if dicom.is_dicom(path):
        raise InputError(
            "dicom-label",
            "{path} is not in a format that can be read. Import it in Slicer, and save it as .seg.nrrd.",
            path=path,
        )
    raise InputError(
        "unsupported-format",
        "{path} is not in a format that can be read. Save it as {formats}.",
        path=path,
        formats=filenames.SUPPORTED_FORMATS_TEXT,
    )


def read_volume(path: Path, content: ContentKind, frame_number: int | None = None) -> Volume:
    """Read one frame of a scan or a label.

    Args:
        path: An image file, or any file of a DICOM series.
        content: Whether to read it as a scan or as a label. In a label, NaN is replaced by 0.
        frame_number: The 1-based frame, or None for a single volume. It is ignored for a label with one frame.

    Returns:
        The frame in its stored axis order.

    Raises:
        InputError: The file cannot be read, or `frame_number` is out of range or is None for a 4D file.
    """
    header = read_header(path, content)
    if content == "label" and header.frame_count == 1:
        frame_number = None
    if header.frame_count > 1 and frame_number is None:
        raise InputError(
            "frame-required",
            "{path} contains {frame_count} frames where one volume is needed. Save that frame on its own.",
            path=path,
            frame_count=header.frame_count,
        )
    frame_index = (frame_number or 1) - 1
    if not 0 <= frame_index < header.frame_count:
        raise InputError(
            "frame-out-of-range",
            "{path} has no frame {frame_number}: its frames count from 1 to {frame_count}.",
            path=path,
            frame_number=frame_number,
            frame_count=header.frame_count,
        )
    with translate_read_errors(path):
        voxels = header.load_frame(frame_index)
        if content == "label":
            voxels = replace_nan_background(voxels)
    return Volume(voxels, header.grid, header.segment_fields, modality=header.modality, warnings=header.warnings)


def read_scan(path: Path, frame_number: int | None = None) -> Volume:
    """Read one frame of a scan, and replace NaN and infinite values by the minimum finite intensity.

    Args:
        path: An image file, or any file of a DICOM series.
        frame_number: The 1-based frame, or None for a single volume.

    Returns:
        The frame in its stored axis order. It is all 0 if no value is finite.

    Raises:
        InputError: The file cannot be read, or `frame_number` is out of range or is None for a 4D file.
    """
    scan = read_volume(path, "image", frame_number)
    if scan.voxels.dtype.kind != "f":
        return scan
    is_finite = np.isfinite(scan.voxels)
    if is_finite.all():
        return scan
    fill_value = scan.voxels[is_finite].min() if is_finite.any() else 0
    return replace(scan, voxels=np.where(is_finite, scan.voxels, fill_value))


def count_frames(path: Path, content: ContentKind) -> int:
    """Return the number of frames of `path` when read as `content`, or 1 if it is unreadable.

    The error of an unreadable file is reported later, when its voxels are read.
    """
    with suppress(InputError):
        return read_header(path, content).frame_count
    return 1


def have_same_grid(*files: tuple[Path, ContentKind]) -> bool:
    """Return whether all `files` are readable and span the same physical region, in any axis order."""
    with suppress(InputError):
        reference_grid, *other_grids = (read_header(*file).grid for file in files)
        return all(reference_grid.has_same_extent(grid.to_scan_space(reference_grid)) for grid in other_grids)
    return False


def has_constant_intensity(scan: Volume) -> bool:
    """Return whether every voxel of `scan` has the same value."""
    return bool(scan.voxels.min() == scan.voxels.max())


def is_frame_annotated(label_path: Path, frame_number: int) -> bool:
    """Check a frame of a 4D label for foreground. An empty frame is considered unannotated.

    Args:
        label_path: The label file.
        frame_number: The 1-based frame.

    Returns:
        True if any voxel of the frame is nonzero.

    Raises:
        InputError: The file cannot be read, or has no such frame.
    """
    return bool(read_volume(label_path, "label", frame_number).voxels.any())


def list_hdf5_datasets(path: Path) -> set[str]:
    """Return the top-level names in the HDF5 file `path`, or an empty set for another format or an unreadable file."""
    if filenames.get_file_format(path) != filenames.HDF5:
        return set()
    try:
        with h5py.File(path, "r", locking=False) as file:
            return set(file)
    except OSError:
        return set()


def _require_supported_size(
    path: Path, size: tuple[int, ...], component_count: int = 1, *, max_axis_count: int = 4
) -> None:
    if math.prod(size) * component_count > MAX_VOXEL_COUNT:
        raise InputError(
            "too-many-voxels",
            "{path} declares a size of {size} voxels, over the limit of {max_count:,}. Crop it.",
            path=path,
            size=size,
            max_count=MAX_VOXEL_COUNT,
        )
    if len(size) < 2 or min(size) < 1 or math.prod(size[max_axis_count:]) > 1:
        raise InputError(
            "unsupported-dimensions",
            "{path} is {size} voxels, which is not a scan or its frames. Save each volume as its own file.",
            path=path,
            size=size,
        )


def _require_real_type(path: Path, dtype: np.dtype) -> None:
    if dtype.names and dtype.names[:3] == ("R", "G", "B"):
        raise InputError("rgb-voxels", "{path} contains RGB colors. Save it with one value per voxel.", path=path)
    if dtype.kind == "c":
        raise InputError("complex-voxels", "{path} contains complex numbers. Save its magnitude.", path=path)
    if dtype.kind not in "buif":
        raise InputError(
            "non-numeric-voxels",
            "{path} contains values of type {dtype}, not numbers. Export it again.",
            path=path,
            dtype=dtype,
        )


def _open_hdf5(path: Path, content: ContentKind) -> ImageHeader:
    with h5py.File(path, "r", locking=False) as file:
        if not isinstance(file.get(content), h5py.Dataset):
            raise InputError(
                "hdf5-dataset-not-found",
                "{path} has no dataset named '{content}'. Store scans as 'image' and labels as 'label'.",
                path=path,
                content=content,
            )
        size = file[content].shape[::-1]
        _require_supported_size(path, size, max_axis_count=3)
        _require_real_type(path, file[content].dtype)
        require_allocated_storage(file, content)
    grid = Grid((*size, 1)[:3], spatial_dims=min(len(size), 3), has_geometry=False)

    def load_frame(_: int) -> NDArray:
        with h5py.File(path, "r", locking=False) as file:
            return _to_native_byte_order(file[content][()]).reshape(grid.shape)

    return ImageHeader(grid, 1, load_frame)


def _open_nifti(path: Path, content: ContentKind) -> ImageHeader:
    nifti = cast(nibabel.Nifti1Image, nibabel.load(path, mmap=False))
    if isinstance(nifti, nibabel.Nifti2Image):
        raise InputError(
            "unsupported-format", "{path} is NIfTI-2, which ITK does not read. Save it as NIfTI-1 or NRRD.", path=path
        )
    proxy = cast(nibabel.arrayproxy.ArrayProxy, nifti.dataobj)
    if not proxy.offset:  # nibabel would read the header as voxels, which shifts the image.
        raise InputError(
            "invalid-header",
            "{path} does not specify where its voxels start (vox_offset is 0). Export it again.",
            path=path,
        )
    _require_supported_size(path, nifti.shape)
    _require_real_type(path, proxy.dtype)
    byte_count = proxy.offset + math.prod(nifti.shape) * proxy.dtype.itemsize
    is_compressed = filenames.get_extension(path) == ".nii.gz"
    VoxelStream(path, 0, byte_count, "gzip" if is_compressed else None).require_complete()
    grid, warnings = read_nifti_grid(path, nifti)
    frame_count = math.prod(nifti.shape[3:])
    is_scaled_label = content == "label" and proxy.dtype.kind in "iu" and (proxy.slope, proxy.inter) != (1, 0)
    read_voxels = _read_scaled_nifti_label if is_scaled_label else _read_nifti_voxels
    return ImageHeader(
        grid, frame_count, _create_frame_loader(path, read_voxels, frame_count, grid.shape), warnings=warnings
    )


def _load_nifti_proxy(path: Path) -> "nibabel.arrayproxy.ArrayProxy":
    return cast(nibabel.arrayproxy.ArrayProxy, cast(nibabel.Nifti1Image, nibabel.load(path, mmap=False)).dataobj)


def _read_nifti_voxels(path: Path) -> NDArray:
    """Read with nibabel, which rejects a truncated file. ITK would return the missing voxels as zeros."""
    return _to_native_byte_order(np.asarray(_load_nifti_proxy(path))).T


def _read_scaled_nifti_label(path: Path) -> NDArray:
    proxy = _load_nifti_proxy(path)
    return scale_label(_to_native_byte_order(proxy.get_unscaled()).T, float(proxy.slope), float(proxy.inter))


def _open_itk(path: Path, content: ContentKind) -> ImageHeader:
    """Open a NRRD or MetaImage file."""
    is_nrrd = filenames.get_file_format(path) == filenames.NRRD
    header = NrrdHeader.from_file(path) if is_nrrd else MetaImageHeader.from_file(path)
    reader = create_itk_reader(path)
    component_count = reader.GetNumberOfComponents()
    dtype = get_component_type(reader)
    _require_supported_size(path, reader.GetSize(), component_count)
    _require_real_type(path, dtype)
    for stream in header.find_streams(dtype.itemsize):
        stream.require_complete()
    is_sequence = filenames.get_extension(path) == filenames.SEQUENCE_EXTENSION
    if isinstance(header, NrrdHeader):
        grid, warnings = correct_nrrd_grid(get_reader_grid(reader), header)
        grid, source_warnings = restore_source_geometry(grid, header)
        if content == "image":
            warnings += source_warnings
        is_sequence |= "list" in header.kinds or header.time_axis_index is not None
    else:
        grid, warnings = header.correct_grid(get_reader_grid(reader))
    frame_count = math.prod(reader.GetSize()[3:])
    segment_fields = {
        key: _decode_itk_metadata(reader.GetMetaData(key))
        for key in reader.GetMetaDataKeys()
        if key.startswith("Segment")
    }
    if content == "label" and segment_fields:
        load_frame = _create_frame_loader(path, _read_itk_voxels, frame_count, (*grid.shape, component_count))
    elif component_count == 1:
        load_frame = _create_frame_loader(path, _read_itk_voxels, frame_count, grid.shape)
    elif frame_count > 1 or segment_fields or not is_sequence:
        raise InputError(
            "multi-component-voxels",
            "{path} has {component_count} values per voxel (colors, layers or vectors). Save one per file.",
            path=path,
            component_count=component_count,
        )
    else:
        frame_count = component_count
        load_frame = _create_frame_loader(path, _read_sequence_voxels, component_count, grid.shape)
    return ImageHeader(grid, frame_count, load_frame, segment_fields, warnings=warnings)


def _decode_itk_metadata(text: str) -> str:
    """Decode the non-UTF-8 bytes that SimpleITK returns as surrogate escapes and cannot write back."""
    return decode_header_text(text.encode(errors="surrogateescape"))


def _read_itk_voxels(path: Path) -> NDArray:
    reader = create_itk_reader(path)
    if filenames.get_file_format(path) == filenames.NRRD:
        header = NrrdHeader.from_file(path)
        if header.compression == "bzip2" or header.time_axis_index is not None:  # ITK supports neither.
            return header.read_voxels(get_component_type(reader))
        return sitk.GetArrayFromImage(reader.Execute())
    return MetaImageHeader.from_file(path).verify_voxels(sitk.GetArrayFromImage(reader.Execute()))


def _read_sequence_voxels(path: Path) -> NDArray:
    """Read a Slicer sequence as [frame, Z, Y, X]. ITK returns its frames as the components of each voxel."""
    return np.ascontiguousarray(np.moveaxis(_read_itk_voxels(path), -1, 0))


def _create_frame_loader(
    path: Path, read_voxels: Callable[[Path], NDArray], frame_count: int, shape: tuple[int, ...]
) -> Callable[[int], NDArray]:
    if frame_count == 1:
        return lambda _: read_voxels(path).reshape(shape)

    def load_frame(frame_index: int) -> NDArray:
        voxels = _read_cached_voxels(read_voxels, path, get_change_token(path))
        return voxels.reshape(frame_count, *shape)[frame_index].copy()

    return load_frame


@lru_cache(maxsize=2)  # One entry for a scan and one for its label.
def _read_cached_voxels(read_voxels: Callable[[Path], NDArray], path: Path, change_token: tuple[int, ...]) -> NDArray:
    """Cache all frames, because they are requested one by one and a compressed file has no random access."""
    return read_voxels(path)


def _to_native_byte_order(voxels: NDArray) -> NDArray:
    return voxels.astype(voxels.dtype.newbyteorder("="), copy=False)
