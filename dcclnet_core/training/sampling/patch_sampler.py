"""The patch sampler: foreground oversampling, patch extraction, and spatial and intensity augmentation."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from dcclnet_core.data.cache import CachedCase
from dcclnet_core.planning.plan import Plan
from dcclnet_core.runtime.seeding import RandomStream, create_rng, seed_torch
from dcclnet_core.training.sampling.base import Batch, are_all_classes_annotated
from dcclnet_core.training.sampling.device_cache import DeviceCache
from dcclnet_core.training.sampling.patch_locations import (
    HardNegative,
    PatchLocation,
    PatchLocationSampler,
    sample_uniform_location,
)
from dcclnet_core.training.teacher.pseudo_labeler import PseudoLabeler
from dcclnet_core.transforms.intensity import augment_intensity
from dcclnet_core.transforms.spatial import AugmentationConfig, sample_patch_transforms

_BOUNDARY_NEGATIVES_PER_PSEUDO_LABELED_PATCH = 0.2
# A patch center stays this far inside the slice: a fraction of the patch size or of the slice size, whichever is less.
_CENTER_MARGIN_OF_PATCH = 0.35
_CENTER_MARGIN_OF_SLICE = 0.45
_MAX_DEPTH_SHIFT = 0.25  # of the patch depth
_CT_CROP_PROBABILITY = 0.04  # for each of the four borders of a patch
_MIN_CROP_EXTENT_PIXELS = 4
_CT_INTENSITY_STRENGTH = 0.2  # Hounsfield units are calibrated, so they vary little between scanners


class PatchSampler:
    """Samples augmented square patches around labeled structures, pseudo-labels and hard negatives.

    The slices of a 3D patch share one in-plane transform, and are scaled across slices by nearest-neighbor selection.

    Args:
        device_cache: The preprocessed scans.
        labeled_cases: The source of the labeled patches.
        unlabeled_cases: The source of the unlabeled patches, if the plan has any.
        plan: Gives the patch size, the patch counts, the preprocessing and the seed.
        augmentation: The ranges of the spatial augmentation.
        get_hard_negatives: Returns the current pool of mined hard negatives in `labeled_cases`.
        pseudo_labeler: Provides up to half of the labeled patches. None if the run uses no pseudo-labels.
    """

    def __init__(
        self,
        device_cache: DeviceCache,
        labeled_cases: Sequence[CachedCase],
        unlabeled_cases: Sequence[CachedCase],
        plan: Plan,
        augmentation: AugmentationConfig,
        *,
        get_hard_negatives: Callable[[], Sequence[HardNegative]],
        pseudo_labeler: PseudoLabeler | None,
    ) -> None:
        self._device_cache = device_cache
        self._runtime = device_cache.runtime
        self._labeled_cases = labeled_cases
        self._unlabeled_cases = unlabeled_cases
        self._plan = plan
        self._augmentation = augmentation
        self._get_hard_negatives = get_hard_negatives
        self._pseudo_labeler = pseudo_labeler
        self._are_all_classes_annotated = are_all_classes_annotated(labeled_cases)
        self._patch_width = plan.setup.patch_size[-1]
        self._crop_width = augmentation.compute_crop_width(self._patch_width)
        self._location_sampler = PatchLocationSampler(device_cache, self._patch_width)
        # The homogeneous coordinates (x, y, 1) of each pixel center, with x and y from -1 to 1.
        rows, columns = (2 * np.indices(plan.setup.patch_size[-2:], np.float32) + 1) / self._patch_width - 1
        coordinates = np.stack([columns, rows, np.ones_like(rows)], axis=-1).reshape(-1, 3)
        self._pixel_coordinates = self._runtime.copy_to_device(coordinates)

    def sample_batch(self, step: int) -> Batch:
        """Return the batch of `step`, given the current pseudo-labels and hard negatives."""
        plan, runtime = self._plan, self._runtime
        labeled_count = plan.setup.labeled_patch_count
        rng = create_rng(plan.seed, RandomStream.PATCHES, step)
        locations = self._sample_locations(rng)
        image_crops, label_crops = self._extract_crops(locations, labeled_count, rng)

        transforms = sample_patch_transforms(self._augmentation, len(locations), self._patch_width, rng)
        grid = (self._pixel_coordinates @ runtime.copy_to_device(transforms)).view(-1, *plan.setup.patch_size[-2:], 2)
        images = functional.grid_sample(image_crops, grid, align_corners=False)
        labels = functional.grid_sample(
            runtime.copy_to_device(label_crops).float(), grid[:labeled_count], mode="nearest", align_corners=False
        )
        seed_torch(runtime.device, plan.seed, RandomStream.AUGMENTATION, step)
        strength = _CT_INTENSITY_STRENGTH if plan.preprocessing.ct_window else 1
        if plan.architecture.spatial_dims == 3:
            # A step has few 3D patches, so each modality of each patch gets its own intensity parameters.
            volumes = images.unflatten(1, (plan.setup.patch_size[0], -1)).transpose(1, 2)
            images = augment_intensity(volumes.flatten(0, 1), strength, rng, runtime).reshape(volumes.shape)
        else:
            images = augment_intensity(images, strength, rng, runtime)
            labels = labels[:, 0]

        annotated_classes = None
        if not self._are_all_classes_annotated:
            masks = [location.annotated_classes for location in locations[:labeled_count]]
            annotated_classes = runtime.copy_to_device(np.array(masks))
        return Batch(
            runtime.convert_memory_format(images),
            labels.to(torch.int64),
            annotated_classes,
            [location.case for location in locations],
        )

    def _sample_locations(self, rng: np.random.Generator) -> list[PatchLocation]:
        """Sample labeled locations, boundary negatives, pseudo-labeled and unlabeled locations, in that order."""
        setup, sampler, pseudo_labeler = self._plan.setup, self._location_sampler, self._pseudo_labeler
        pseudo_labels = pseudo_labeler.pseudo_labels if pseudo_labeler else []
        pseudo_fraction = pseudo_labeler.batch_fraction if pseudo_labeler else 0.0
        pseudo_count = min(setup.labeled_patch_count // 2, math.ceil(setup.labeled_patch_count * pseudo_fraction))
        negative_count = round(_BOUNDARY_NEGATIVES_PER_PSEUDO_LABELED_PATCH * pseudo_count)
        regular_count = setup.labeled_patch_count - pseudo_count - negative_count
        hard_negatives = self._get_hard_negatives()
        return [
            *(sampler.sample_labeled_location(self._labeled_cases, rng, hard_negatives) for _ in range(regular_count)),
            *(sampler.sample_boundary_negative(self._labeled_cases, rng) for _ in range(negative_count)),
            *(sampler.sample_pseudo_labeled_location(pseudo_labels, rng) for _ in range(pseudo_count)),
            *(sample_uniform_location(self._unlabeled_cases, rng) for _ in range(setup.unlabeled_patch_count)),
        ]

    def _extract_crops(
        self, locations: Sequence[PatchLocation], labeled_count: int, rng: np.random.Generator
    ) -> tuple[Tensor, NDArray[np.uint8]]:
        """Extract crops that contain each patch at any angle and scale. Outside the scan, they are background."""
        preprocessing, crop_width = self._plan.preprocessing, self._crop_width
        selections = [self._select_slices(location, rng) for location in locations]
        image_slice_count, label_slice_count = (len(indices) for indices in selections[0])
        batch_shape = len(locations), image_slice_count, preprocessing.modality_count, crop_width, crop_width
        images = torch.full(batch_shape, preprocessing.padding_value, device=self._runtime.device)
        labels = np.zeros((labeled_count, label_slice_count, crop_width, crop_width), np.uint8)

        slice_shapes = np.array([location.case.resampled_shape for location in locations])
        margins = np.minimum(_CENTER_MARGIN_OF_PATCH * self._patch_width, _CENTER_MARGIN_OF_SLICE * slice_shapes)
        centers = np.clip([location.center for location in locations], margins, slice_shapes - margins)
        corners = np.rint(centers).astype(int) - crop_width // 2
        starts = corners.clip(0)
        stops = np.minimum(corners + crop_width, slice_shapes)
        if preprocessing.ct_window:
            starts, stops = self._shrink_bounds_randomly(locations, starts, stops, rng)

        bounds = np.stack([starts, stops, starts - corners, stops - corners], axis=1).tolist()
        for index, location in enumerate(locations):
            source_start, source_stop, target_start, target_stop = bounds[index]
            source_region = tuple(map(slice, source_start, source_stop))
            rows, columns = map(slice, target_start, target_stop)
            image_indices, label_indices = selections[index]
            patch_range, scan_range, offsets = _find_slices_inside(image_indices, location.case.slice_count)
            slices = self._device_cache.get_image(location.case, (scan_range, ..., *source_region))
            images[index, patch_range, :, rows, columns] = slices[offsets]
            if location.read_label:
                patch_range, scan_range, offsets = _find_slices_inside(label_indices, location.case.slice_count)
                labels[index, patch_range, rows, columns] = location.read_label(scan_range, *source_region)[offsets]
        return images.flatten(1, 2), labels

    def _select_slices(self, location: PatchLocation, rng: np.random.Generator) -> tuple[list[int], list[int]]:
        """Return the ascending slice indices of a patch's image and label. In 3D, some may be outside the scan."""
        preprocessing, case = self._plan.preprocessing, location.case
        if self._plan.architecture.spatial_dims == 2:
            return preprocessing.get_neighbor_indices(location.slice_index, case.slice_count), [location.slice_index]
        depth = self._plan.setup.patch_size[0]
        max_log_scale = self._augmentation.max_log_scale
        step = preprocessing.compute_slice_step(case.slice_spacing_mm) * math.exp(rng.uniform(-1, 1) * max_log_scale)
        margin = min(_CENTER_MARGIN_OF_PATCH * depth * step, _CENTER_MARGIN_OF_SLICE * case.slice_count)
        center = location.slice_index + 0.5 + rng.uniform(-1, 1) * _MAX_DEPTH_SHIFT * depth * step
        center = min(max(center, margin), case.slice_count - margin)
        indices = np.floor(center + (np.arange(depth) - depth // 2) * step).astype(int).tolist()
        return indices, indices

    def _shrink_bounds_randomly(
        self, locations: Sequence[PatchLocation], starts: NDArray, stops: NDArray, rng: np.random.Generator
    ) -> tuple[NDArray, NDArray]:
        """Move some borders toward the center, to simulate a CT that was cropped tightly and padded with air."""
        shape = (2, *starts.shape)
        extents = rng.integers(_MIN_CROP_EXTENT_PIXELS, max(self._patch_width // 2, _MIN_CROP_EXTENT_PIXELS + 1), shape)
        extents_before, extents_after = np.where(rng.random(shape) < _CT_CROP_PROBABILITY, extents, self._crop_width)
        centers = np.clip(np.rint([location.center for location in locations]).astype(int), starts, stops - 1)
        return np.maximum(starts, centers - extents_before), np.minimum(stops, centers + extents_after)


def _find_slices_inside(indices: Sequence[int], slice_count: int) -> tuple[slice, slice, slice | list[int]]:
    """Return the part of ascending `indices` inside the scan, the slices that it spans, and its offsets in those."""
    start, stop = bisect_left(indices, 0), bisect_left(indices, slice_count)
    offsets = [index - indices[start] for index in indices[start:stop]]
    is_consecutive = offsets == list(range(len(offsets)))  # a slice avoids a copy
    return slice(start, stop), slice(indices[start], indices[stop - 1] + 1), slice(None) if is_consecutive else offsets
