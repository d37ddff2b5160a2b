"""Open NIfTI, NRRD and MetaImage headers with ITK, and convert them to grids."""

from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock

import numpy as np
import SimpleITK as sitk

from dcclnet_core.geometry.grid import Grid
from dcclnet_core.io.formats.nrrd_header import NrrdHeader
from dcclnet_core.io.itk_locale import enable_utf8_paths
from dcclnet_core.io.read_errors import UnreadableFileError
from dcclnet_core.schemas import filenames

# ITK prints a warning per file for some headers that it reads correctly, such as those of the ACDC dataset.
sitk.ProcessObject.SetGlobalWarningDisplay(False)
enable_utf8_paths()
# Concurrent header reads in a new process can abort it with a double free inside ITK.
_HEADER_LOCK = Lock()


def create_itk_reader(path: Path) -> sitk.ImageFileReader:
    """Create an ITK reader and read the header of a file.

    Args:
        path: A NIfTI, NRRD or MetaImage file.

    Returns:
        The reader. For a NRRD file with a `time_axis_index`, it provides the header but cannot read the voxels.

    Raises:
        RuntimeError: ITK cannot parse the header.
        UnreadableFileError: A NRRD file does not start with a NRRD header.
    """
    header = NrrdHeader.from_file(path) if filenames.get_file_format(path) == filenames.NRRD else None
    if header and header.time_axis_index is not None:
        with TemporaryDirectory() as directory:
            substitute_path = Path(directory, "header.nrrd")
            substitute_path.write_bytes(header.create_list_axis_header())
            return create_itk_reader(substitute_path)
    with _HEADER_LOCK:
        reader = sitk.ImageFileReader()
        reader.SetImageIO(filenames.get_file_format(path))
        reader.SetFileName(str(path))
        reader.ReadImageInformation()
    return reader


def get_component_type(reader: sitk.ImageFileReader) -> np.dtype:
    """Return the NumPy type of one voxel component in the file of `reader`."""
    return sitk.GetArrayFromImage(sitk.Image([1, 1], reader.GetPixelID())).dtype


def get_reader_grid(reader: sitk.ImageFileReader) -> Grid:
    """Return the grid of the first three axes of the file of `reader`, as validated by `create_grid`."""
    axis_count = reader.GetDimension()
    spatial_dims = min(axis_count, 3)
    axes = np.eye(3)
    direction_matrix = np.reshape(reader.GetDirection(), (axis_count, axis_count))
    axes[:spatial_dims, :spatial_dims] = direction_matrix[:spatial_dims, :spatial_dims]
    return create_grid(reader.GetSize(), axes, np.array((*reader.GetSpacing(), 1.0)[:3]), reader.GetOrigin())


def create_grid(size: tuple[int, ...], axes: np.ndarray, spacing: np.ndarray, origin: tuple[float, ...]) -> Grid:
    """Create a 3D grid from the geometry of an image with two or more axes.

    Args:
        size: The number of voxels along each axis, in x, y, z order. Axes after the third are ignored.
        axes: The 3x3 matrix whose columns are the axis directions.
        spacing: The three voxel sizes. A negative value flips its axis.
        origin: The position of the first voxel.

    Returns:
        The grid, with a positive spacing.

    Raises:
        UnreadableFileError: The axes do not span 3D space.
    """
    if not abs(np.linalg.det(axes * spacing)) > 0:
        raise UnreadableFileError(
            "degenerate-grid",
            "its first three axes do not span 3D space: a voxel size is zero or not a number, two axes are parallel, "
            "or one is not spatial. Export it again.",
        )
    return Grid(
        size=(*size, 1)[:3],
        spacing=tuple(np.abs(spacing).tolist()),
        origin=(*origin, 0.0)[:3],
        direction=tuple((axes * np.sign(spacing)).ravel().tolist()),  # ITK also reads a negative spacing as a flip.
        spatial_dims=min(len(size), 3),
    )
