"""Write a label map on the exact grid of its scan, as NIfTI, NRRD, MetaImage, HDF5 or a Slicer segmentation."""

import errno
import gzip
import io
import math
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import h5py
import nibabel
import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from dcclnet_core.errors import EngineError, InputError
from dcclnet_core.geometry.grid import Grid
from dcclnet_core.io.draft_fingerprint import ITK_FILE_NOTES_KEY, create_fingerprint_metadata, tag_segments
from dcclnet_core.io.formats.itk_headers import create_itk_reader
from dcclnet_core.io.formats.metaimage_header import MetaImageHeader
from dcclnet_core.io.formats.nrrd_geometry import copy_nrrd_space, create_true_affine_metadata
from dcclnet_core.io.formats.nrrd_header import NrrdHeader
from dcclnet_core.io.formats.seg_nrrd import create_segment_fields
from dcclnet_core.io.image_reader import read_volume
from dcclnet_core.io.voxel_counts import count_voxels_by_value
from dcclnet_core.schemas import filenames
from dcclnet_core.schemas.label_classes import LabelClass
from dcclnet_core.utils.atomic_io import replace_with_retry

# With the mapped extension, ITK writes the header and the voxels to one file, which is valid under either extension.
_ATTACHED_HEADER_EXTENSIONS = {".mhd": ".mha", ".nhdr": ".nrrd"}
_NIFTI_GEOMETRY_FIELDS = (
    "pixdim",
    "toffset",
    "xyzt_units",
    "qform_code",
    "sform_code",
    "srow_x",
    "srow_y",
    "srow_z",
    "quatern_b",
    "quatern_c",
    "quatern_d",
    "qoffset_x",
    "qoffset_y",
    "qoffset_z",
)


def write_labels(
    path: Path,
    labels: NDArray[np.uint8],
    classes: Sequence[LabelClass],
    grid: Grid,
    scan_path: Path,
    *,
    is_draft: bool = False,
) -> list[str]:
    """Write class indices as the user's label values, then read the file back to verify it.

    Args:
        path: The output file, whose extension selects the format.
        labels: Class indices as [Z, Y, X] or [frame, Z, Y, X], with 0 for background.
        classes: The classes that the indices from 1 refer to.
        grid: The grid of the scan.
        scan_path: The scan, from which format-specific geometry fields are copied.
        is_draft: Whether to store fingerprints in the header, so that later edits can be detected.

    Returns:
        The serialized fingerprint of each frame, or an empty list unless `is_draft`.

    Raises:
        OSError: The disk is full, or the file cannot be created.
        EngineError: The file that was read back differs from `labels` or `grid`.
    """
    values = [0, *(label_class.value for label_class in classes)]
    voxels = np.array(values, get_smallest_label_dtype(classes))[np.ascontiguousarray(labels)]
    voxels = voxels.reshape(-1, *grid.shape)
    extension = filenames.get_extension(path)
    file_format = filenames.get_file_format(path)
    is_segmentation = extension == filenames.SEGMENTATION_EXTENSION
    staging_path = path.with_name(filenames.get_stem(path) + _ATTACHED_HEADER_EXTENSIONS.get(extension, extension))
    display_grid = grid.get_display_grid()
    fingerprints = create_fingerprint_metadata(labels, classes, grid) if is_draft else {}
    if grid.itk_grid and file_format == filenames.METAIMAGE:
        itk_metadata = fingerprints | {"ITK_VoxelUnits": MetaImageHeader.from_file(scan_path).length_unit}
    else:
        itk_metadata = fingerprints | create_true_affine_metadata(grid)
    try:
        if file_format == filenames.NIFTI:
            _write_nifti(staging_path, voxels, scan_path, fingerprints)
        elif file_format == filenames.HDF5:
            _write_hdf5(staging_path, voxels, grid, fingerprints)
        elif len(voxels) > 1 or extension == filenames.SEQUENCE_EXTENSION:
            _write_frames(staging_path, voxels, display_grid, scan_path, itk_metadata)
        elif is_segmentation:
            if is_draft:
                voxel_counts = count_voxels_by_value(labels, len(classes)).tolist()
                segment_fields = create_segment_fields(tag_segments(labels, classes, grid), grid, voxel_counts)
            else:
                segment_fields = create_segment_fields(classes, grid)
            _write_image(staging_path, display_grid.create_image(voxels), itk_metadata | segment_fields)
        else:
            _write_image(staging_path, display_grid.create_image(voxels, spatial_dims=grid.spatial_dims), itk_metadata)
        if file_format == filenames.get_file_format(scan_path) == filenames.NRRD and staging_path.exists():
            # A segmentation stays in LPS, because the Slicer module displays it over an LPS copy of the scan.
            copy_nrrd_space(staging_path, NrrdHeader.from_file(scan_path), units_only=is_segmentation)
    finally:
        if staging_path.exists():
            replace_with_retry(staging_path, path)
    if not _verify_written_labels(path, voxels, grid):
        if shutil.disk_usage(path.parent).free < voxels.nbytes:  # ITK does not report why a write failed.
            raise OSError(errno.ENOSPC, "No space left on device", str(path))
        raise EngineError(
            "write-verification-failed",
            "The result for {scan_path} could not be written exactly in {directory}. Try another directory.",
            scan_path=scan_path,
            directory=path.parent,
        )
    return list(fingerprints.values())


def get_smallest_label_dtype(classes: Sequence[LabelClass]) -> np.dtype:
    """Return the smallest integer type, at least uint8, that holds the label value of each of `classes`."""
    return np.result_type(np.uint8, *(np.min_scalar_type(label_class.value) for label_class in classes))


def _write_nifti(path: Path, voxels: NDArray, scan_path: Path, metadata: dict[str, str]) -> None:
    scan = cast(nibabel.Nifti1Image, nibabel.load(scan_path))
    has_all_frames = len(voxels) == math.prod(scan.shape[3:])
    shape = scan.shape if has_all_frames else scan.shape[:3]
    image = type(scan)(voxels.T.reshape(shape), affine=None, dtype=voxels.dtype)
    # The raw header is needed, since `nibabel.load` drops the sign of a spacing, which ITK interprets as a flip.
    with nibabel.openers.ImageOpener(str(scan_path)) as file:
        scan_header = nibabel.Nifti1Header(file.read(nibabel.Nifti1Header.sizeof_hdr), check=False)
    # Programs differ in whether they use the qform or the sform. Copying both aligns the label with the scan in all.
    for field_name in _NIFTI_GEOMETRY_FIELDS:
        image.header[field_name] = scan_header[field_name]
    image.header["descrip"] = metadata.get(ITK_FILE_NOTES_KEY, "")
    if len(metadata) > 1:  # `descrip` holds the fingerprint of only one frame.
        image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", "".join(metadata.values()).encode()))
    image.to_filename(path)


def _write_hdf5(path: Path, voxels: NDArray, grid: Grid, metadata: dict[str, str]) -> None:
    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        file.create_dataset("label", data=voxels.reshape(grid.shape[-grid.spatial_dims :]), compression="gzip")
        file["label"].attrs.update(metadata)
    path.write_bytes(content.getbuffer())


def _write_frames(path: Path, voxels: NDArray, grid: Grid, scan_path: Path, metadata: dict[str, str]) -> None:
    """Write a 4D image if ITK reads the scan as one, and otherwise a Slicer sequence."""
    scan_format = filenames.get_file_format(scan_path)
    scan_reader = create_itk_reader(scan_path) if scan_format else None
    if scan_reader is not None and scan_reader.GetDimension() == 4:
        frames = [grid.create_image(frame) for frame in voxels]
        _write_image(path, sitk.JoinSeries(frames, scan_reader.GetOrigin()[3], scan_reader.GetSpacing()[3]), metadata)
        return
    scan_fields = {}
    if scan_format == filenames.NRRD:
        scan_header = NrrdHeader.from_file(scan_path)
        scan_fields = scan_header.key_values | scan_header.fields
    _write_sequence(path, voxels, grid, scan_fields, metadata)


def _write_sequence(
    path: Path, voxels: NDArray, grid: Grid, scan_fields: dict[str, str], metadata: dict[str, str]
) -> None:
    """Write a Slicer volume sequence directly, since ITK cannot write its NRRD axis of kind `list`."""
    origin = _format_nrrd_vector(grid.origin)
    axis_vectors = [_format_nrrd_vector(vector) for vector in (grid.direction_matrix * grid.spacing).T.tolist()]
    index_fields = {"type": "numeric", "values": " ".join(map(str, range(len(voxels))))}
    for key, text in scan_fields.items():
        if match := re.fullmatch(r"axis \d index (type|values)", key):
            index_fields[match[1]] = text
    index_name = _parse_first_string(scan_fields.get("labels", "")) or "frame"
    index_unit = _parse_first_string(scan_fields.get("units", ""))
    header_lines = (
        "NRRD0005",
        f"type: {voxels.dtype.name}",
        "dimension: 4",
        "space: left-posterior-superior",
        f"sizes: {' '.join(map(str, (len(voxels), *grid.size)))}",
        f"space directions: none {' '.join(axis_vectors)}",
        "kinds: list domain domain domain",
        f'labels: "{index_name}" "" "" ""',
        f'units: "{index_unit}" "" "" ""',
        f"endian: {sys.byteorder}",
        "encoding: gzip",
        f"space origin: {origin}",
        "DataNodeClassName:=vtkMRMLLabelMapVolumeNode",
        *(f"axis 0 index {key}:={text}" for key, text in index_fields.items()),
        *(f"{key}:={text}" for key, text in metadata.items()),
    )
    compressed_voxels = gzip.compress(np.moveaxis(voxels, 0, -1).tobytes(), compresslevel=1, mtime=0)
    path.write_bytes("\n".join((*header_lines, "", "")).encode() + compressed_voxels)


def _format_nrrd_vector(vector: Sequence[float]) -> str:
    return f"({','.join(map(repr, vector))})"


def _parse_first_string(field_value: str) -> str:
    """Return the first nonempty quoted string of a per-axis NRRD field, or an empty string."""
    return next((text for text in shlex.split(field_value) if text), "")


def _write_image(path: Path, image: sitk.Image, metadata: dict[str, str]) -> None:
    for key, value in metadata.items():
        image.SetMetaData(key, value)
    try:
        sitk.WriteImage(
            image, str(path), useCompression=True, compressionLevel=1, imageIO=filenames.get_file_format(path)
        )
    except RuntimeError:
        path.unlink(missing_ok=True)  # The verification in `write_labels` reports the failure.


def _verify_written_labels(path: Path, voxels: NDArray, grid: Grid) -> bool:
    """Return whether reading `path` gives exactly the frames `voxels` on `grid`."""
    try:
        frames = (read_volume(path, "label", index + 1) for index in range(len(voxels)))
        return all(
            written.grid.matches(grid)
            and written.grid.get_display_grid().matches(grid.get_display_grid())
            and np.array_equal(written.voxels.reshape(grid.shape), expected)
            for written, expected in zip(frames, voxels, strict=True)
        )
    except InputError:
        return False
