"""Verify that an HDF5 dataset is backed by data. HDF5 returns a fill value for unwritten regions of any size."""

import math
from pathlib import Path

import h5py

from dcclnet_core.io.read_errors import UnreadableFileError

# By dataset name: the maximum ratio of declared to written bytes, and the size in bytes up to which any ratio is
# accepted. Labels have higher limits, since they are often stored sparsely.
_ALLOCATION_LIMITS = {"image": (4, 2**24), "label": (16, 2**27)}


def require_allocated_storage(file: h5py.File, name: str) -> None:
    """Reject a large dataset that is mostly unwritten, unless it is the label of a valid image of the same shape.

    Args:
        file: An open HDF5 file.
        name: The dataset, `image` or `label`.

    Raises:
        UnreadableFileError: The dataset declares far more bytes than were written.
    """
    dataset = file[name]
    max_ratio, max_unchecked_bytes = _ALLOCATION_LIMITS[name]
    if dataset.nbytes <= max_unchecked_bytes:
        return
    written_bytes = _count_written_bytes(dataset)
    if dataset.nbytes <= max_ratio * written_bytes:
        return
    if name == "label" and getattr(file.get("image"), "shape", None) == dataset.shape:
        require_allocated_storage(file, "image")
        return
    raise UnreadableFileError(
        "hdf5-dataset-unwritten",
        "its dataset '{name}' declares {declared_bytes:,} bytes of data, of which {written_bytes:,} were written. "
        "Export it again with every voxel written.",
        name=name,
        written_bytes=written_bytes,
        declared_bytes=dataset.nbytes,
    )


def _count_written_bytes(dataset: h5py.Dataset, *, follow_virtual: bool = True) -> int:
    if dataset.is_virtual:
        sources = {(source.file_name, source.dset_name) for source in dataset.virtual_sources()}
        return sum(_count_source_bytes(dataset, *source) for source in sources) if follow_virtual else 0
    if dataset.external:
        return sum(path.stat().st_size for path in {Path(name) for name, *_ in dataset.external} if path.is_file())
    if dataset.chunks:
        return dataset.id.get_num_chunks() * math.prod(dataset.chunks) * dataset.dtype.itemsize
    return dataset.id.get_storage_size()


def _count_source_bytes(virtual_dataset: h5py.Dataset, file_name: str, dataset_name: str) -> int:
    virtual_path = Path(virtual_dataset.file.filename)
    path = virtual_path if file_name == "." else virtual_path.parent / file_name
    if not path.is_file():
        return 0
    with h5py.File(path, "r", locking=False) as file:
        return _count_written_bytes(file[dataset_name], follow_virtual=False) if dataset_name in file else 0
