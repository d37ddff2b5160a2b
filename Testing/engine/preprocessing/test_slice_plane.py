"""Tests that an isotropic scan is sliced in the plane of the labeled scans, regardless of cropping."""

import pytest
import SimpleITK as sitk

from dcclnet_core.geometry.grid import Grid
from dcclnet_core.inference.model_file import load_model
from dcclnet_core.io.image_reader import Volume
from dcclnet_core.preprocessing.pipeline import PreprocessingConfig
from dcclnet_core.preprocessing.reference_statistics import ReferenceStatistics
from dcclnet_core.preprocessing.scan_descriptor import ScanDescriptor
from dcclnet_core.preprocessing.storage_convention import StorageConvention

from support import OBLIQUE_DIRECTION, REPOSITORY_ROOT, create_noise

ORIGIN = (5, 6, 7)
UNCROPPED, X_SLAB, Y_SLAB = (
    Grid(size, (2, 2, 2), ORIGIN, OBLIQUE_DIRECTION) for size in ((40, 44, 36), (8, 44, 36), (40, 8, 36))
)
THICK_SAGITTAL = Grid((12, 44, 36), (6, 2, 2), ORIGIN, OBLIQUE_DIRECTION)
SHORT_AXIS = Grid((40, 44, 8), (2, 2, 8), ORIGIN, sitk.VersorTransform((0.6, 0.8, 0), 0.7).GetMatrix())


@pytest.mark.parametrize(
    ("labeled_grids", "grid", "expected_array_axis"),
    [
        ([UNCROPPED], X_SLAB, 0),
        ([UNCROPPED], Y_SLAB, 0),
        ([X_SLAB, UNCROPPED], X_SLAB, 0),
        ([X_SLAB], UNCROPPED, 2),
        ([THICK_SAGITTAL], UNCROPPED, 2),
        ([UNCROPPED], THICK_SAGITTAL, 2),
        ([UNCROPPED], Grid((1, 44, 36), (2, 2, 2), ORIGIN), 2),
        ([SHORT_AXIS], Y_SLAB, 1),
    ],
)
def test_only_isotropic_scan_uses_plane_of_labeled_scans(labeled_grids, grid, expected_array_axis):
    preprocessing = PreprocessingConfig(None, "robust", storage_convention=StorageConvention.from_grids(labeled_grids))
    assert preprocessing.get_orientation(grid).axis_order[0] == expected_array_axis


def test_format_3_model_slices_slab_along_its_shortest_axis():
    preprocessing = load_model(REPOSITORY_ROOT / "Testing/stored/version4/model.safetensors").preprocessing
    assert preprocessing.get_orientation(X_SLAB).axis_order[0] == 0


def test_slab_differs_in_field_of_view_and_not_in_plane():
    uncropped, slab = (
        ScanDescriptor.from_scan(Volume(create_noise(0, grid.shape), grid)) for grid in (UNCROPPED, X_SLAB)
    )
    (difference,) = ReferenceStatistics.from_descriptors([uncropped]).describe_scan_differences(slab)
    assert difference.startswith("covers 16x88x72 mm")
