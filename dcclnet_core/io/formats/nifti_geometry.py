"""Choose a NIfTI file's grid from its three sources of geometry: `pixdim`, the qform and the sform."""

from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
from numpy.typing import NDArray

from dcclnet_core.errors import InputError
from dcclnet_core.geometry.grid import Grid
from dcclnet_core.io.formats.itk_headers import create_grid, create_itk_reader, get_reader_grid
from dcclnet_core.io.read_errors import ReaderWarnings
from dcclnet_core.messages import Message

# Shear is measured as the largest cosine between two voxel axes.
_MAX_ROUNDING_SHEAR = 1e-5
_MIN_SIGNIFICANT_SHEAR = 5e-3
_ITK_MAX_SHEAR = 1e-4
_SPACING_TOLERANCE = 0.01
# NIfTI's transform codes.
_SCANNER_SPACE = 1
_ALIGNED_SPACE = 2
_SPATIAL_UNIT_MASK = 0b111  # the bits of `xyzt_units` that hold the length unit
_RAS_TO_LPS = np.diag([-1, -1, 1])
_MILLIMETERS_PER_UNIT = {1: 1000, 3: 0.001}  # by NIfTI's codes for meters and microns


def read_nifti_grid(path: Path, nifti: "nibabel.Nifti1Image") -> tuple[Grid, ReaderWarnings]:
    """Determine the grid of a NIfTI file.

    Args:
        path: The file.
        nifti: The same file, opened with nibabel.

    Returns:
        The grid in LPS millimeters, and a warning if `pixdim` and the sform give different voxel sizes.

    Raises:
        InputError: A sheared sform in scanner space conflicts with a qform.
        UnreadableFileError: The voxel axes do not span 3D space.
    """
    header = nifti.header
    sform = header.get_sform()[:3]
    pixdim = header["pixdim"][1:4].astype(float)
    sform_spacing = np.linalg.norm(sform[:, :3], axis=0)
    if not (header["sform_code"] and sform_spacing.all()):
        has_transform = bool(header["qform_code"] or header["sform_code"])
        return replace(get_reader_grid(create_itk_reader(path)), has_stored_direction=has_transform), ()

    axes = _RAS_TO_LPS @ sform[:, :3] / sform_spacing
    shear = np.abs(axes.T @ axes - np.eye(3)).max()
    if header["qform_code"] and header["sform_code"] == _SCANNER_SPACE and shear > _MIN_SIGNIFICANT_SHEAR:
        raise InputError(
            "nifti-shear-conflict",
            "{path} is sheared, as by a tilted gantry, and also contains an orthogonal geometry (qform). Programs "
            "differ in which they use, so labels could shift. Use its DICOM series, or save it and its label "
            "as NRRD.",
            path=path,
        )
    is_conflicting = ~np.isclose(sform_spacing, pixdim, rtol=_SPACING_TOLERANCE, atol=0)
    is_conflicting[len(nifti.shape) :] = False
    millimeters_per_unit = _MILLIMETERS_PER_UNIT.get(int(header["xyzt_units"]) & _SPATIAL_UNIT_MASK, 1)
    affine = _RAS_TO_LPS @ sform * millimeters_per_unit
    spacing = np.linalg.norm(affine[:, :3], axis=0)
    sform_grid = create_grid(nifti.shape, affine[:, :3] / spacing, spacing, tuple(affine[:, 3].tolist()))
    uses_sform = is_conflicting.any() and _should_use_sform_spacing(
        header, sform_spacing[is_conflicting], pixdim[is_conflicting]
    )

    if header["qform_code"] or shear < _MAX_ROUNDING_SHEAR or (uses_sform and shear < _ITK_MAX_SHEAR / 2):
        grid = get_reader_grid(create_itk_reader(path))
        if uses_sform:
            grid = replace(sform_grid, itk_grid=grid)
    elif is_conflicting.any() and _is_placeholder_spacing(sform_spacing[is_conflicting]):
        grid = replace(sform_grid, spacing=tuple((pixdim * millimeters_per_unit).tolist()))
        uses_sform = False
    else:  # ITK rejects a sheared sform if there is no qform.
        grid = sform_grid
        uses_sform = True

    # An sform without scale or offset, as in ACDC, states no voxel size. A shear lengthens a column of the sform.
    is_placeholder_sform = _is_placeholder_spacing(sform_spacing) and not sform[:, 3].any()
    volume_ratio = abs(np.linalg.det(sform[:, :3])) / pixdim.prod()
    has_equal_volume = shear > _MIN_SIGNIFICANT_SHEAR and abs(volume_ratio - 1) < _SPACING_TOLERANCE
    if not is_conflicting.any() or is_placeholder_sform or has_equal_volume:
        return grid, ()
    resolution = (
        "The sform is used; Slicer and ITK use pixdim." if uses_sform else "pixdim is used, as in Slicer and ITK."
    )
    message = Message(
        "{path} has two voxel sizes: {pixdim} mm in pixdim and {sform_spacing} mm in its sform. {resolution} "
        "If that is wrong, correct the header.",
        path=path,
        pixdim=_format_spacing(pixdim * millimeters_per_unit),
        sform_spacing=_format_spacing(sform_spacing * millimeters_per_unit),
        resolution=resolution,
    )
    return grid, (("spacing-conflict", message),)


def _format_spacing(spacing: NDArray) -> str:
    return " x ".join(f"{length:.4g}" for length in spacing)


def _should_use_sform_spacing(header: "nibabel.Nifti1Header", sform_spacing: NDArray, pixdim: NDArray) -> bool:
    """Choose between `sform_spacing` and `pixdim`, which hold only the axes on which they conflict."""
    if _is_placeholder_spacing(sform_spacing):
        return False
    if not header["qform_code"]:  # The sform is the only transform, but a registration to a template may rescale.
        return _is_placeholder_spacing(pixdim) or header["sform_code"] <= _ALIGNED_SPACE
    # With a real qform, an sform outside scanner space is a registration, and the scan may really have 1 mm voxels.
    qform, sform = header.get_qform(), header.get_sform()
    is_placeholder_qform = np.allclose(np.abs(qform), np.eye(4), atol=1e-6)
    # A registration would also rotate or translate.
    rigid_qform, rigid_sform = (
        transform[:3] / [*nibabel.affines.voxel_sizes(transform), 1] for transform in (qform, sform)
    )
    is_rescaled_qform = header["sform_code"] == _ALIGNED_SPACE and np.allclose(rigid_qform, rigid_sform, atol=1e-3)
    return _is_placeholder_spacing(pixdim) and (
        is_placeholder_qform or is_rescaled_qform or header["sform_code"] == _SCANNER_SPACE
    )


def _is_placeholder_spacing(spacing: NDArray) -> bool:
    return bool(np.allclose(spacing, 1, atol=1e-3))
