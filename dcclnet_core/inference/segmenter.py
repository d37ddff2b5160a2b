"""Segmentation of scans with a trained model: reading, inference, post-processing and writing."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dcclnet_core.errors import InputError
from dcclnet_core.geometry.grid import Grid
from dcclnet_core.inference.base import Prediction
from dcclnet_core.inference.factory import create_inferer
from dcclnet_core.inference.model_file import Model
from dcclnet_core.inference.output_paths import require_replaceable
from dcclnet_core.inference.postprocessing import RemovedComponents
from dcclnet_core.io.image_reader import Volume, has_constant_intensity
from dcclnet_core.io.label_writer import write_labels
from dcclnet_core.io.scan_reader import read_scan_source
from dcclnet_core.io.voxel_counts import count_voxels_by_value
from dcclnet_core.messages import Message, join_messages
from dcclnet_core.networks.batch_norm_fusion import fuse_batch_norm
from dcclnet_core.preprocessing.pipeline import PreprocessedScan
from dcclnet_core.preprocessing.scan_descriptor import ScanDescriptor
from dcclnet_core.runtime.device import select_runtime
from dcclnet_core.schemas.cases import ScanSource
from dcclnet_core.schemas.error_hints import ErrorHint
from dcclnet_core.storage.output_manifest import OutputManifest
from dcclnet_core.utils.atomic_io import write_atomically
from dcclnet_core.utils.codec import encode
from dcclnet_core.utils.formatting import format_count


class Segmenter:
    """Holds `model` on `device`, as named for `select_runtime`, to segment any number of scans.

    Raises:
        InputError: `device` is unknown or unusable.
    """

    def __init__(self, model: Model, device: str) -> None:
        self.model = model
        self.runtime = select_runtime(device)
        self.network = self.runtime.move_module_to_device(fuse_batch_norm(model.network))
        self.inferer = create_inferer(model.architecture, model.preprocessing, model.inference_config.tta, self.runtime)

    def read_scan(self, source: ScanSource) -> Volume:
        """Read the scan at `source`, and check that the model can segment it.

        Raises:
            InputError: The scan is unreadable or constant, or its modality count or header does not suit the model.
        """
        scan = read_scan_source(source)
        preprocessing = self.model.preprocessing
        if has_constant_intensity(scan):
            raise InputError(
                "constant-intensity",
                "{path} has the same value in every voxel. Export the scan again.",
                path=source.image_path,
            )
        modality_count = 1 + len(scan.extra_modalities)
        if modality_count != preprocessing.modality_count:
            raise InputError(
                "modality-count-mismatch",
                "The model takes {expected_count} sequences per scan, and {path} has {actual_count}. {hint}",
                expected_count=preprocessing.modality_count,
                path=source.image_path,
                actual_count=modality_count,
                hint=ErrorHint.PROVIDE_ALL_MODALITIES,
            )
        preprocessing.storage_convention.require_unambiguous(scan.grid, source, uses_spacing=preprocessing.uses_spacing)
        return scan

    def predict(self, scan: Volume) -> NDArray[np.uint8]:
        """Return the post-processed class indices of `scan`, on its original grid."""
        return self.predict_with_removals(scan)[0]

    def predict_with_removals(self, scan: Volume) -> tuple[NDArray[np.uint8], RemovedComponents]:
        """Return the result of `predict` for `scan`, and what post-processing removed."""
        preprocessed_scan = PreprocessedScan(scan, self.model.preprocessing)
        prediction, removed = self.predict_slices(preprocessed_scan)
        return preprocessed_scan.orientation.apply_inverse(prediction.labels), removed

    def predict_slices(self, preprocessed_scan: PreprocessedScan) -> tuple[Prediction, RemovedComponents]:
        """Predict and post-process `preprocessed_scan` in slice orientation. Removed voxels keep their confidence."""
        prediction = self.inferer.predict_labels(
            self.network, preprocessed_scan.slice_source, preprocessed_scan.shape[1:]
        )
        return prediction, self.model.inference_config.postprocessing.apply(
            *prediction, math.prod(preprocessed_scan.spacing)
        )

    def compute_removed_volume_ml(self, removed: RemovedComponents, grid: Grid) -> float | None:
        """Return the volume of `removed` on `grid`, or None if the voxel size is unknown."""
        measurement_grid = self.model.preprocessing.get_measurement_grid(grid)
        return removed.voxel_count * measurement_grid.voxel_volume_ml if measurement_grid else None

    def format_removal_note(self, removed: RemovedComponents, grid: Grid) -> str:
        """Describe `removed` on `grid` in one sentence, or return an empty string if nothing was removed."""
        if not removed.component_count:
            return ""
        volume_ml = self.compute_removed_volume_ml(removed, grid)
        volume = format_count(removed.voxel_count, "voxel") if volume_ml is None else f"{volume_ml:.3g} ml"
        components = format_count(removed.component_count, "small component")
        return f"Post-processing removed {components} of low confidence ({volume})."

    def find_distribution_warnings(self, scan: Volume, labels: NDArray[np.uint8]) -> Iterator[str]:
        """Compare a scan and its prediction with the training data.

        Args:
            scan: The scan.
            labels: Its predicted class indices.

        Yields:
            One predicate per difference, to complete a sentence whose subject is the scan.
        """
        model = self.model
        if model.preprocessing.storage_convention.is_direction_missing(scan.grid) and scan.grid.scan_header:
            yield "may have left and right swapped, as this model is too old to record the labeled scans' flips"
        yield from model.reference_statistics.describe_scan_differences(ScanDescriptor.from_scan(scan))
        voxel_counts = count_voxels_by_value(labels, len(model.classes))
        if voxel_counts.any():
            volumes = (voxel_counts * math.prod(model.preprocessing.get_spacing(scan.grid))).tolist()
            outliers = list(model.reference_statistics.describe_volume_outliers(volumes, model.classes))
            if outliers:
                yield Message("has an unusual result: {outliers}", outliers=join_messages("; ", outliers))

    def write_prediction(
        self, output_path: Path, labels: NDArray[np.uint8], grid: Grid, scan_path: Path, manifest: OutputManifest
    ) -> None:
        """Write a prediction atomically, marked as a draft.

        Args:
            output_path: The file to write. Its extension selects the format.
            labels: Class indices on `grid`.
            grid: The scan's grid.
            scan_path: The scan that was segmented.
            manifest: Records the file, so that a later run can detect edits to it.

        Raises:
            InputError: `output_path` exists and must not be replaced.
        """
        with write_atomically(output_path) as temporary_path:
            fingerprints = write_labels(temporary_path, labels, self.model.classes, grid, scan_path, is_draft=True)
            require_replaceable(output_path, scan_path, manifest)  # the user may have edited it since the first check
            manifest.record_output(
                output_path,
                content_path=temporary_path,
                scan_path=scan_path,
                classes=[encode(label_class) for label_class in self.model.classes],
                fingerprints=fingerprints,
            )
