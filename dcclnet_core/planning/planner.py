"""The planner: one rule per unset recipe setting, based on dataset statistics and never on the dataset's identity."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from dcclnet_core.config.recipe import Recipe
from dcclnet_core.data.case_summary import CaseSummary
from dcclnet_core.data.checks.report import DatasetReport
from dcclnet_core.geometry.orientation import Orientation
from dcclnet_core.inference.tta import InferenceConfig, TTAConfig
from dcclnet_core.planning.batch_size import estimate_step_count, resolve_batch_size
from dcclnet_core.planning.dataset_statistics import DatasetStatistics, compute_dataset_statistics
from dcclnet_core.planning.network_3d import select_patch_size_3d
from dcclnet_core.planning.symmetry import has_rotated_scans
from dcclnet_core.planning.training_setup import SamplerKind, TeacherKind, resolve_sampler_kind, resolve_teacher_kind
from dcclnet_core.planning.warm_start import get_warm_start_preprocessing
from dcclnet_core.preprocessing.modality_detection import is_ct_dataset
from dcclnet_core.preprocessing.pipeline import PreprocessingConfig
from dcclnet_core.preprocessing.reference_statistics import ReferenceStatistics
from dcclnet_core.runtime.device import Runtime
from dcclnet_core.schemas.filenames import normalize_name

_MAX_PATIENT_COUNT_FOR_TEACHER = 4
_TEACHER_STEPS_PER_VOXEL = 3e-4  # with this many steps per voxel of a scan, the teacher can pseudo-label eight scans
_MIN_CT_WINDOW_HU = 20

_PIXELS_ACROSS_STRUCTURE = 32
_PIXELS_ACROSS_THICKNESS = 6
_PIXELS_ACROSS_FIELD_OF_VIEW = 80

_NEIGHBOR_COUNT = 2
_MIN_STRUCTURE_SLICES_FOR_NEIGHBORS = 12
_MAX_ANISOTROPY_FOR_NEIGHBORS = 3

_PATCH_WIDTH_RANGE = (64, 128)
_PATCH_WIDTH_MULTIPLE = 16
_PATCH_PER_STRUCTURE_WIDTH = 1.25
_MAX_PATCH_PER_FIELD_OF_VIEW = 0.8

_MIN_COUNTERPART_CORRELATION = 0.8
_MIN_COMPONENT_FRACTION = 0.5  # of the smallest labeled volume


@dataclass(frozen=True)
class DerivedSettings:
    """Holds the planner's results. `Plan` documents the fields."""

    recipe: Recipe
    preprocessing: PreprocessingConfig
    inference_config: InferenceConfig
    reference_statistics: ReferenceStatistics
    volume_ranges: tuple[tuple[float, float], ...] = ()


def derive_settings(
    recipe: Recipe,
    report: DatasetReport,
    runtime: Runtime,
    raise_if_cancelled: Callable[[], None] = lambda: None,
    parent_preprocessing: PreprocessingConfig | None = None,
) -> DerivedSettings:
    """Derive the preprocessing, the inference settings and the unset recipe settings from a dataset.

    Args:
        recipe: The user's recipe.
        report: The checked dataset.
        runtime: The training device, which affects the batch size and the expected number of steps.
        raise_if_cancelled: Called after each labeled case is measured.
        parent_preprocessing: The preprocessing of the model to warm-start from, or None.

    Returns:
        The derived settings.
    """
    derives_teacher = recipe.teacher is None
    derives_spacing = recipe.size is None
    derives_ct_windows = recipe.intensity == "robust"
    measure_labels = resolve_sampler_kind(recipe) is SamplerKind.PATCH or derives_ct_windows or recipe.clean_up
    statistics = compute_dataset_statistics(
        report, PreprocessingConfig(recipe.size, recipe.intensity), raise_if_cancelled, measure_labels=measure_labels
    )
    preprocessing = statistics.preprocessing
    reference_statistics = _inherit_ct_modality(statistics, parent_preprocessing)
    recipe = _select_semi_supervised_components(recipe, statistics)
    is_parent_3d = parent_preprocessing is not None and parent_preprocessing.anisotropy is not None
    if is_parent_3d and recipe.spatial_dims is None and not recipe.enabled_2d_only_settings:
        recipe = replace(recipe, spatial_dims=3)
    if not measure_labels:
        recipe = resolve_batch_size(recipe, runtime)
        return DerivedSettings(recipe, preprocessing, InferenceConfig(), reference_statistics)

    if derives_ct_windows:
        preprocessing = _add_ct_windows(preprocessing, statistics, is_first_ct=bool(reference_statistics.is_ct))
    if derives_spacing:
        spacing_mm = _select_target_spacing(statistics)
        preprocessing = replace(preprocessing, target_spacing_mm=spacing_mm)
        if recipe.spatial_dims == 3:
            preprocessing = replace(preprocessing, anisotropy=_select_anisotropy(statistics, spacing_mm))
        else:
            preprocessing = replace(preprocessing, neighbor_count=_select_neighbor_count(statistics, spacing_mm))
        # A parent with other spatial dimensions is refused later, by its architecture.
        has_parent_dimensions = is_parent_3d == (recipe.spatial_dims == 3)
        if parent_preprocessing and parent_preprocessing.slice_size is None and has_parent_dimensions:
            preprocessing = get_warm_start_preprocessing(preprocessing, parent_preprocessing)
        recipe = _add_patch_size(recipe, statistics, preprocessing)
    if derives_teacher and resolve_teacher_kind(recipe) is TeacherKind.PSEUDO_LABELS:
        recipe = replace(recipe, teacher=_has_budget_for_pseudo_labels(recipe, statistics, preprocessing, runtime))

    tta = _select_symmetries(recipe, statistics, preprocessing)
    return DerivedSettings(
        resolve_batch_size(recipe, runtime),
        preprocessing,
        InferenceConfig(tta.use_flips, tta.use_rotations, _select_min_component_volumes(recipe, statistics)),
        reference_statistics,
        _compute_volume_ranges(statistics),
    )


def _inherit_ct_modality(
    statistics: DatasetStatistics, parent_preprocessing: PreprocessingConfig | None
) -> ReferenceStatistics:
    """Treat scans of ambiguous modality, such as crops of soft tissue, as CT if the parent model was trained on CT."""
    is_ambiguous = all(
        summary.descriptor and summary.descriptor.modality.is_ct is None for summary in statistics.labeled_cases
    )
    if is_ambiguous and parent_preprocessing and parent_preprocessing.ct_window:
        return replace(statistics.reference_statistics, is_ct=True)
    return statistics.reference_statistics


def _select_semi_supervised_components(recipe: Recipe, statistics: DatasetStatistics) -> Recipe:
    if not statistics.unlabeled_cases:
        return replace(recipe, aux_decoders=False, teacher=False, vit=False)
    if recipe.teacher is None:
        patients = {normalize_name(summary.case.patient) for summary in statistics.labeled_cases}
        return replace(recipe, teacher=len(patients) <= _MAX_PATIENT_COUNT_FOR_TEACHER)
    return recipe


def _has_budget_for_pseudo_labels(
    recipe: Recipe, statistics: DatasetStatistics, preprocessing: PreprocessingConfig, runtime: Runtime
) -> bool:
    grids = [summary.grid for summary in statistics.unlabeled_cases if summary.grid]
    voxel_counts = [
        preprocessing.get_orientation(grid).get_shape(grid)[0] * math.prod(preprocessing.compute_resampled_shape(grid))
        for grid in grids
    ]
    return bool(_TEACHER_STEPS_PER_VOXEL * np.median(voxel_counts) <= estimate_step_count(recipe, runtime))


def _add_ct_windows(
    preprocessing: PreprocessingConfig, statistics: DatasetStatistics, *, is_first_ct: bool
) -> PreprocessingConfig:
    """Give each CT modality a window with the median and the interquartile range of its foreground."""
    scans = statistics.label_statistics
    evidence_by_modality = zip(*(scan.extra_modality_evidence for scan in scans), strict=True)
    is_ct_by_modality = [is_first_ct, *(is_ct_dataset(evidence) for evidence in evidence_by_modality)]
    intensities = np.concatenate([scan.foreground_intensities for scan in scans], axis=1)
    quartiles = np.percentile(intensities, (25, 50, 75), axis=1).T.tolist()
    first_window, *extra_windows = (
        (median, max(upper - lower, _MIN_CT_WINDOW_HU)) if is_ct else None
        for is_ct, (lower, median, upper) in zip(is_ct_by_modality, quartiles, strict=True)
    )
    extra_ct_windows = tuple(extra_windows) if any(extra_windows) else ()
    return replace(preprocessing, ct_window=first_window, extra_ct_windows=extra_ct_windows)


def _select_target_spacing(statistics: DatasetStatistics) -> float:
    """Select the coarsest in-plane spacing in mm that resolves the foreground and its thinnest class."""
    min_thickness_mm = min(
        float(np.median([structure.thickness_mm for structure in structures]))
        for structures in statistics.structures_by_class[1:]
    )
    spacing_mm = min(
        _compute_foreground_width(statistics) / _PIXELS_ACROSS_STRUCTURE, min_thickness_mm / _PIXELS_ACROSS_THICKNESS
    )
    native_spacing_mm = min(statistics.preprocessing.median_spacing_mm[1:])
    # Scans are upsampled only if the field of view would otherwise have too few pixels.
    return min(max(spacing_mm, native_spacing_mm), _compute_field_of_view(statistics) / _PIXELS_ACROSS_FIELD_OF_VIEW)


def _select_anisotropy(statistics: DatasetStatistics, target_spacing_mm: float) -> float:
    """Select the slice spacing of a 3D network, in pixels: the dataset's, but no finer than the pixels."""
    anisotropy = _compute_slice_spacing(statistics) / target_spacing_mm
    # Without a spacing, slices may be much thicker than they appear, so none is dropped.
    return max(anisotropy, 1) if statistics.preprocessing.has_physical_spacing else anisotropy


def _compute_slice_spacing(statistics: DatasetStatistics) -> float:
    """Return the median slice spacing in mm of the labeled scans or of all scans, whichever is larger."""
    preprocessing = statistics.preprocessing
    summaries = (*statistics.labeled_cases, *statistics.unlabeled_cases)
    slice_spacings = [preprocessing.get_spacing(summary.grid)[0] for summary in summaries if summary.grid]
    # Thin slices in the labeled scans do not help if most of the dataset has thick ones.
    return max(preprocessing.median_spacing_mm[0], float(np.median(slice_spacings)))


def _select_neighbor_count(statistics: DatasetStatistics, target_spacing_mm: float) -> int:
    """Add neighboring slices as channels if slices are thin and the foreground spans many of them."""
    slice_spacing_mm = _compute_slice_spacing(statistics)
    depth_mm = _compute_foreground_depth(statistics)
    has_thin_slices = slice_spacing_mm <= _MAX_ANISOTROPY_FOR_NEIGHBORS * target_spacing_mm
    spans_many_slices = depth_mm >= _MIN_STRUCTURE_SLICES_FOR_NEIGHBORS * slice_spacing_mm
    return _NEIGHBOR_COUNT if has_thin_slices and spans_many_slices else 0


def _add_patch_size(recipe: Recipe, statistics: DatasetStatistics, preprocessing: PreprocessingConfig) -> Recipe:
    """Set `window` and, in 3D, `window_depth` where unset, so that a patch contains the foreground and some context."""
    width_mm = min(
        _PATCH_PER_STRUCTURE_WIDTH * _compute_foreground_width(statistics),
        _MAX_PATCH_PER_FIELD_OF_VIEW * _compute_field_of_view(statistics),
    )
    width = _PATCH_WIDTH_MULTIPLE * round(width_mm / preprocessing.target_spacing_mm / _PATCH_WIDTH_MULTIPLE)
    width = math.ceil(np.clip(width, *_PATCH_WIDTH_RANGE) / recipe.stride) * recipe.stride
    if preprocessing.anisotropy is None:
        return replace(recipe, window=recipe.window or width)
    depth_mm = _PATCH_PER_STRUCTURE_WIDTH * _compute_foreground_depth(statistics)
    slice_spacing_mm = preprocessing.anisotropy * preprocessing.target_spacing_mm
    depth, width = select_patch_size_3d(depth_mm / slice_spacing_mm, width, recipe.stride)
    return replace(recipe, window=recipe.window or width, window_depth=recipe.window_depth or depth)


def _compute_foreground_depth(statistics: DatasetStatistics) -> float:
    """Return the median extent across slices in mm of the largest foreground component."""
    return float(np.median([structure.extent_mm[0] for structure in statistics.structures_by_class[0]]))


def _compute_foreground_width(statistics: DatasetStatistics) -> float:
    """Return the median in-plane extent in mm of the largest foreground component."""
    return float(np.median([max(structure.extent_mm[1:]) for structure in statistics.structures_by_class[0]]))


def _compute_field_of_view(statistics: DatasetStatistics) -> float:
    """Return the median in-plane extent in mm of the labeled scans."""
    return float(np.median([max(scan.field_of_view_mm[1:]) for scan in statistics.label_statistics]))


def _select_symmetries(recipe: Recipe, statistics: DatasetStatistics, preprocessing: PreprocessingConfig) -> TTAConfig:
    """Select the flips and rotations for training and test-time augmentation.

    Flips require every class to lie on the midline, and rotations require rotated scans in the dataset. Neither is
    used if it could make a class look like an unlabeled symmetric counterpart.
    """
    if recipe.flip_probability is not None:
        is_enabled = recipe.flip_probability > 0 and resolve_sampler_kind(recipe) is SamplerKind.PATCH
        return TTAConfig(use_flips=is_enabled, use_rotations=is_enabled)
    structures_by_class = statistics.structures_by_class[1:]
    correlations = [
        np.median([structure.mirror_correlation for structure in structures], axis=0)
        for structures in structures_by_class
    ]
    has_vertical_counterpart, has_lateral_counterpart = np.max(correlations, axis=0) >= _MIN_COUNTERPART_CORRELATION
    is_on_midline = all(structure.is_on_midline for structures in structures_by_class for structure in structures)
    labeled_thumbnails = _list_valid_thumbnails(statistics.labeled_cases, preprocessing)
    unlabeled_thumbnails = _list_valid_thumbnails(statistics.unlabeled_cases, preprocessing)
    is_rotated = bool(labeled_thumbnails) and has_rotated_scans(labeled_thumbnails, unlabeled_thumbnails)
    return TTAConfig(
        use_flips=is_on_midline and not has_lateral_counterpart,
        use_rotations=is_rotated and not (has_vertical_counterpart or has_lateral_counterpart),
    )


def _list_valid_thumbnails(
    summaries: Sequence[CaseSummary], preprocessing: PreprocessingConfig
) -> list[NDArray[np.float32]]:
    """Skip a scan that preprocessing does not orient by its header, because its thumbnail would appear rotated."""
    return [
        summary.descriptor.thumbnail
        for summary in summaries
        if summary.descriptor
        and summary.grid
        and preprocessing.get_orientation(summary.grid) == Orientation.from_grid(summary.grid)
    ]


def _select_min_component_volumes(recipe: Recipe, statistics: DatasetStatistics) -> tuple[float | None, ...]:
    """Enable post-processing for each class that is one connected component in every labeled scan."""
    return tuple(
        _MIN_COMPONENT_FRACTION * min(structure.volume_mm3 for structure in structures)
        if recipe.clean_up and all(structure.is_single_component for structure in structures)
        else None
        for structures in statistics.structures_by_class
    )


def _compute_volume_ranges(statistics: DatasetStatistics) -> tuple[tuple[float, float], ...]:
    """Return each class's range of volumes in mm³. The minimum is 0 if a fully annotated scan lacks the class."""
    fully_annotated_count = sum(not scan.is_partially_annotated for scan in statistics.label_statistics)
    ranges = []
    for structures in statistics.structures_by_class:
        volumes = [structure.volume_mm3 for structure in structures]
        ranges.append((min(volumes) if len(volumes) == fully_annotated_count else 0.0, max(volumes)))
    return tuple(ranges)
