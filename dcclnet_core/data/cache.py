"""Cache preprocessed cases as HDF5 files that are read one patch at a time, so that memory use stays bounded."""

import hashlib
import io
import math
import shutil
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray

from dcclnet_core.data.case_summary import create_case_summary, read_case_labels
from dcclnet_core.errors import EngineError, InputError
from dcclnet_core.io.image_reader import read_header
from dcclnet_core.io.scan_reader import read_scan_source
from dcclnet_core.preprocessing.pipeline import PreprocessedScan, PreprocessingConfig, SliceSource
from dcclnet_core.schemas.cases import Case
from dcclnet_core.schemas.dataset_options import MissingStructures
from dcclnet_core.schemas.error_hints import ErrorHint
from dcclnet_core.schemas.label_classes import IGNORE_INDEX, LabelClass, get_class_indices
from dcclnet_core.utils.atomic_io import write_bytes_atomically
from dcclnet_core.utils.codec import format_hash_input

_MAX_OPEN_FILE_COUNT = 192
_SLICE_BATCH_SIZE = 32
_MAX_CHUNK_LENGTH = 128


@dataclass(frozen=True, eq=False)
class CachedCase:
    """Describes the cache file of one case.

    The file holds the dataset `image` [Z, modalities, H, W]. That of a labeled case also holds `label` [Z, H, W] and
    `reference`, the class indices before in-plane resampling. K is the number of classes, including background.
    """

    path: Path
    shape: tuple[int, ...]
    """The number of slices, rows and columns before resampling."""
    resampled_shape: tuple[int, ...]
    """The number of rows and columns (H, W) after resampling."""
    volume_mm3: float
    """The volume of the scan's field of view."""
    annotated_classes: NDArray[np.bool_]
    """[K]: True for each class that is annotated, so that a pixel without it is a true negative."""
    class_presence: NDArray[np.bool_]
    """[Z, K]: True where a slice contains a foreground class."""
    annotated_slice_indices: list[int]
    """The slices with at least one pixel that is not `IGNORE_INDEX`. An unlabeled case lists every slice."""
    image_bytes: int
    slice_spacing_mm: float

    @property
    def slice_count(self) -> int:
        """The number of slices, Z."""
        return self.shape[0]

    @property
    def aspect_ratio(self) -> float:
        """The number of columns divided by the number of rows, before resampling."""
        return self.shape[2] / self.shape[1]

    @property
    def pixel_count(self) -> int:
        """The number of resampled pixels of one modality, over all slices."""
        return self.slice_count * math.prod(self.resampled_shape)

    @cached_property
    def slice_indices_by_class(self) -> list[tuple[int, list[int]]]:
        """The index of each foreground class in the case, with the indices of the slices that contain it."""
        return [
            (class_index, np.flatnonzero(is_present).tolist())
            for class_index, is_present in enumerate(self.class_presence.T)
            if is_present.any()
        ]


class SliceCache:
    """Writes and reads the cache files of a run, and keeps the most recently used ones open.

    Args:
        cache_directory: The directory of the HDF5 files.
        preprocessing: The resampling and normalization that are applied before caching.
        classes: The foreground classes, in the order of their class indices.
        missing_structures: With `not-drawn`, a class that a label lacks is unannotated. Otherwise it is absent.
    """

    def __init__(
        self,
        cache_directory: Path,
        preprocessing: PreprocessingConfig,
        classes: Sequence[LabelClass],
        missing_structures: MissingStructures | None,
    ) -> None:
        self._cache_directory = cache_directory
        self._preprocessing = preprocessing
        self._classes = tuple(classes)
        self._missing_structures = missing_structures
        self._open_files: OrderedDict[Path, tuple[h5py.File, dict[str, h5py.Dataset]]] = OrderedDict()

    def add_case(self, case: Case, case_hash: str) -> CachedCase:
        """Cache a case, unless its file already exists. Several threads may add different cases concurrently.

        Args:
            case: The case to preprocess.
            case_hash: The `CaseSummary.case_hash` that the dataset check computed.

        Returns:
            The description of the cache file.

        Raises:
            InputError: The case cannot be read, or no longer matches `case_hash`.
        """
        grid = read_header(case.image_path, "image").grid  # `case_hash` does not cover the geometry
        key = format_hash_input((case.name, case_hash, grid, case.options, self._preprocessing, self._classes))
        path = self._cache_directory / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.h5"
        try:
            return self._read_metadata(path)
        except (OSError, KeyError):
            write_bytes_atomically(path, self._encode_case(case, case_hash))
            return self._read_metadata(path)

    def read(self, case: CachedCase, dataset_name: str, selection: object) -> NDArray:
        """Read part of a cached array.

        Args:
            case: A result of `add_case`.
            dataset_name: `image`, `label` or `reference`.
            selection: An h5py index expression.

        Returns:
            The selected values.

        Raises:
            EngineError: The file is corrupt or missing. The cache is deleted, so that resuming rebuilds it.
        """
        try:
            return self._open_datasets(case)[dataset_name][selection]
        except (OSError, KeyError) as error:
            self.close()
            shutil.rmtree(self._cache_directory, ignore_errors=True)  # the other files may be corrupt too
            raise EngineError(
                "cache-corrupt", "{path} was damaged or removed. {hint}", path=case.path, hint=ErrorHint.RESUME_TRAINING
            ) from error

    def create_slice_source(self, case: CachedCase) -> SliceSource:
        """Return the image of `case` as an inferer reads it, at strictly ascending slice indices."""

        def read_slices(slice_indices: list[int]) -> NDArray[np.float32]:
            start, stop = slice_indices[0], slice_indices[-1] + 1
            is_contiguous = stop - start == len(slice_indices)  # HDF5 reads a range much faster than a list
            return self.read(case, "image", slice(start, stop) if is_contiguous else slice_indices)

        return SliceSource(read_slices, case.slice_count, case.resampled_shape, case.slice_spacing_mm)

    def _open_datasets(self, case: CachedCase) -> dict[str, h5py.Dataset]:
        if case.path not in self._open_files:
            if len(self._open_files) == _MAX_OPEN_FILE_COUNT:
                _, (oldest_file, _) = self._open_files.popitem(last=False)
                oldest_file.close()
            file = h5py.File(case.path, "r", locking=False, rdcc_nbytes=0)
            self._open_files[case.path] = file, dict(file)
        self._open_files.move_to_end(case.path)
        return self._open_files[case.path][1]

    def close(self) -> None:
        """Close every open file. A later read reopens its file."""
        while self._open_files:
            _, (file, _) = self._open_files.popitem()
            file.close()

    def _read_metadata(self, path: Path) -> CachedCase:
        with h5py.File(path, "r", locking=False) as file:
            class_presence = file["present"][()]
            annotated_classes = class_presence.any(axis=0) | (self._missing_structures != "not-drawn")
            # Background is always annotated, and so is a class that a reviewer accepted as empty.
            annotated_classes[[0, *file.attrs.get("accepted", ())]] = True
            image = file["image"]
            return CachedCase(
                path,
                shape=tuple(file.attrs["shape"].tolist()),
                resampled_shape=image.shape[2:],
                volume_mm3=float(file.attrs["volume"]),
                annotated_classes=annotated_classes,
                class_presence=class_presence,
                annotated_slice_indices=np.flatnonzero(file["counted"][()]).tolist(),
                image_bytes=image.nbytes,
                slice_spacing_mm=float(file.attrs["slice_spacing"]),
            )

    def _encode_case(self, case: Case, expected_hash: str) -> memoryview:
        """Preprocess `case` and return the content of its cache file."""
        scan = read_scan_source(case.source)
        labels = read_case_labels(case, scan)
        if create_case_summary(case, scan, labels).case_hash != expected_hash:
            raise InputError(
                "case-changed-during-read",
                "{path} or its label changed while it was being read. Try again.",
                path=case.image_path,
            )
        preprocessed = PreprocessedScan(scan, self._preprocessing)
        slice_count = preprocessed.shape[0]
        class_presence = np.zeros((slice_count, len(self._classes) + 1), bool)
        is_slice_annotated = np.ones(slice_count, bool)
        buffer = io.BytesIO()  # HDF5 cannot recover from a full disk, so the file is built in memory
        with h5py.File(buffer, "w") as file:
            image_shape = (slice_count, self._preprocessing.modality_count, *preprocessed.resampled_shape)
            image = _create_chunked_dataset(file, "image", image_shape, np.float32)
            for start in range(0, slice_count, _SLICE_BATCH_SIZE):
                stop = min(start + _SLICE_BATCH_SIZE, slice_count)
                image[start:stop] = preprocessed.get_slices(range(start, stop))
            if labels:
                reference = preprocessed.orientation.apply(labels.to_class_indices(self._classes))
                label_shape = (slice_count, *preprocessed.resampled_shape)
                _create_chunked_dataset(file, "label", label_shape, np.uint8)[:] = preprocessed.resample_labels(
                    reference
                )
                _create_chunked_dataset(file, "reference", reference.shape, np.uint8, compression="lzf")[:] = reference
                accepted_segments = [segment for segment in labels.segments if segment.accepted_tag]
                accepted_indices = get_class_indices(accepted_segments, self._classes)
                file.attrs["accepted"] = np.array([index for index in accepted_indices if index], int)
                for slice_index, plane in enumerate(reference):
                    class_presence[slice_index, plane[(plane > 0) & (plane != IGNORE_INDEX)]] = True
                    is_slice_annotated[slice_index] = (plane != IGNORE_INDEX).any()
            file["present"] = class_presence
            file["counted"] = is_slice_annotated
            volume_mm3 = math.prod(preprocessed.shape) * math.prod(preprocessed.spacing)
            file.attrs.update(shape=preprocessed.shape, volume=volume_mm3, slice_spacing=preprocessed.spacing[0])
        return buffer.getbuffer()


def _create_chunked_dataset(
    file: h5py.File, name: str, shape: tuple[int, ...], dtype: type[np.generic], compression: str | None = None
) -> h5py.Dataset:
    """Create a dataset with a checksum per chunk, so that corruption is detected before it is trained on."""
    chunk_shape = (math.ceil(length / math.ceil(length / _MAX_CHUNK_LENGTH)) for length in shape[1:])
    return file.create_dataset(name, shape, dtype, chunks=(1, *chunk_shape), fletcher32=True, compression=compression)
