"""The dataset statistics from which the planner derives settings."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dcclnet_core.data.case_summary import CaseSummary
from dcclnet_core.data.checks.report import DatasetReport
from dcclnet_core.data.checks.scan_checks import compute_reference_statistics
from dcclnet_core.planning.label_statistics import LabelStatistics, StructureStatistics, compute_label_statistics
from dcclnet_core.preprocessing.pipeline import PreprocessingConfig
from dcclnet_core.preprocessing.reference_statistics import ReferenceStatistics
from dcclnet_core.preprocessing.storage_convention import StorageConvention
from dcclnet_core.schemas.cases import Role
from dcclnet_core.utils.parallel import map_in_parallel


@dataclass(frozen=True)
class DatasetStatistics:
    """Describes the labeled and unlabeled scans. The last two fields are empty if the labels were not measured."""

    labeled_cases: Sequence[CaseSummary]
    unlabeled_cases: Sequence[CaseSummary]
    preprocessing: PreprocessingConfig
    """The initial preprocessing, with the labeled scans' modalities, storage convention and median spacing."""
    reference_statistics: ReferenceStatistics
    label_statistics: Sequence[LabelStatistics] = ()
    """One entry per labeled case."""
    structures_by_class: Sequence[Sequence[StructureStatistics]] = ()
    """The measurements of each class in the scans that contain it. Index 0 is the union of all classes.

    Partially annotated scans are used only for a class that no fully annotated scan contains.
    """


def compute_dataset_statistics(
    report: DatasetReport,
    preprocessing: PreprocessingConfig,
    raise_if_cancelled: Callable[[], None],
    *,
    measure_labels: bool,
) -> DatasetStatistics:
    """Compute the statistics of a checked dataset.

    Args:
        report: A report with at least one labeled case.
        preprocessing: The user's slice size and intensity normalization.
        raise_if_cancelled: Called after each labeled case is measured.
        measure_labels: Whether to read each labeled scan again to measure its structures.

    Returns:
        The statistics.
    """
    labeled_cases = [summary for summary in report.cases if summary.grid and summary.case.role is Role.LABELED]
    unlabeled_cases = [summary for summary in report.cases if summary.grid and summary.case.role is Role.UNLABELED]
    preprocessing = _add_scan_properties(preprocessing, labeled_cases)
    volumes_by_class = _compute_class_volumes(labeled_cases, report, preprocessing)
    reference_statistics = compute_reference_statistics(report.cases, volumes_by_class)
    statistics = DatasetStatistics(labeled_cases, unlabeled_cases, preprocessing, reference_statistics)
    if not measure_labels:
        return statistics

    scans = []
    for scan in map_in_parallel(
        lambda summary: compute_label_statistics(summary.case, report.classes, preprocessing), labeled_cases
    ):
        scans.append(scan)
        raise_if_cancelled()
    fully_annotated_scans = [scan for scan in scans if not scan.is_partially_annotated]
    structures_by_class = [
        _list_structures(fully_annotated_scans, class_index) or _list_structures(scans, class_index)
        for class_index in range(len(report.classes) + 1)
    ]
    return replace(statistics, label_statistics=scans, structures_by_class=structures_by_class)


def _add_scan_properties(
    preprocessing: PreprocessingConfig, labeled_cases: Sequence[CaseSummary]
) -> PreprocessingConfig:
    grids = [summary.grid for summary in labeled_cases if summary.grid]
    preprocessing = replace(
        preprocessing,
        modality_count=labeled_cases[0].modality_count,
        has_stacked_modalities=any(summary.case.has_stacked_modalities for summary in labeled_cases),
        storage_convention=StorageConvention.from_grids(grids),
        has_physical_spacing=any(grid.has_geometry for grid in grids),
    )
    spacings = [preprocessing.get_spacing(grid) for grid in grids]
    return replace(preprocessing, median_spacing_mm=tuple(np.median(spacings, axis=0).tolist()))


def _compute_class_volumes(
    labeled_cases: Sequence[CaseSummary], report: DatasetReport, preprocessing: PreprocessingConfig
) -> list[list[float]]:
    """Return each class's volume in mm³ in each fully annotated scan, or [] if a class is in none of them."""
    scans = [
        (report.count_voxels_by_class(summary), math.prod(preprocessing.get_spacing(summary.grid)))
        for summary in labeled_cases
        if summary.grid and not summary.unannotated_slice_count
    ]
    volumes_by_class = [
        [voxel_counts[label_class.display_name] * voxel_volume for voxel_counts, voxel_volume in scans]
        for label_class in report.classes
    ]
    return volumes_by_class if all(any(volumes) for volumes in volumes_by_class) else []


def _list_structures(scans: Sequence[LabelStatistics], class_index: int) -> list[StructureStatistics]:
    return [scan.structures[class_index] for scan in scans if class_index in scan.structures]
