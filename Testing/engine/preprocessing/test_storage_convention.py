"""Tests that a possibly lost header requires `scan_header` wherever its interpretation affects the result."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch

from dcclnet_core import api
from dcclnet_core.config.loader import load_recipe
from dcclnet_core.data.synthetic import create_phantom
from dcclnet_core.errors import AmbiguousInputError
from dcclnet_core.geometry.grid import Grid
from dcclnet_core.io.image_reader import Volume, read_scan
from dcclnet_core.messages import render_message
from dcclnet_core.planning.planner import derive_settings
from dcclnet_core.preprocessing.pipeline import PreprocessedScan, PreprocessingConfig
from dcclnet_core.preprocessing.storage_convention import StorageConvention
from dcclnet_core.runtime.device import Runtime
from dcclnet_core.schemas.cases import ScanSource

from support import (
    AXIS_ORDERS,
    REPOSITORY_ROOT,
    SMALL_SETTINGS,
    create_image,
    create_noise,
    get_finding_codes,
    load_voxel_array,
    permute_and_flip_axes,
    save_image,
)

LPS, RPS, RAS = (tuple(np.diag(signs).ravel().tolist()) for signs in ((1, 1, 1), (-1, 1, 1), (-1, -1, 1)))
SIZE = (100, 80, 30)
SPACING = (2, 2, 4)
ORIGIN = (-70, 30, 5)
FULL_SIZE_AT_1_MM = (200, 160, 120)
RPS_GRID = Grid(SIZE, SPACING, ORIGIN, RPS)
LPS_GRID = Grid(SIZE, SPACING, ORIGIN, LPS)
DEFAULT_GRID = Grid(SIZE)


@pytest.mark.parametrize(
    ("labeled_grid", "grid", "is_ambiguous"),
    [
        (RPS_GRID, DEFAULT_GRID, True),
        (LPS_GRID, DEFAULT_GRID, True),
        (LPS_GRID, Grid(SIZE, direction=RAS), True),
        (RPS_GRID, Grid(SIZE, SPACING), True),
        (RPS_GRID, Grid(SIZE, SPACING, ORIGIN, has_stored_direction=False), True),
        (RPS_GRID, Grid(SIZE, has_geometry=False), True),
        (RPS_GRID, Grid(FULL_SIZE_AT_1_MM), True),
        (Grid((512, 512, 100), (0.8, 0.8, 3), ORIGIN), Grid((512, 512, 300)), True),
        (DEFAULT_GRID, RPS_GRID, True),
        (DEFAULT_GRID, LPS_GRID, True),
        (RPS_GRID, LPS_GRID, False),
        (RPS_GRID, Grid(FULL_SIZE_AT_1_MM, direction=RPS), False),
        (LPS_GRID, Grid(FULL_SIZE_AT_1_MM), False),
        (LPS_GRID, Grid(SIZE, SPACING), False),
        (Grid(SIZE, origin=ORIGIN), DEFAULT_GRID, False),
        (Grid(SIZE, SPACING), RPS_GRID, False),
        (DEFAULT_GRID, Grid((90, 90, 20)), False),
        (DEFAULT_GRID, Grid(SIZE, has_geometry=False), False),
    ],
)
def test_header_is_ambiguous_only_if_its_interpretations_differ(labeled_grid, grid, is_ambiguous):
    convention = StorageConvention.from_grids([labeled_grid])
    try:
        convention.require_unambiguous(grid, ScanSource("scan.nii"))
    except AmbiguousInputError as error:
        assert is_ambiguous and error.choices == ("scan_header=stated", "scan_header=labelled")
    else:
        assert not is_ambiguous


def test_default_header_is_ambiguous_if_labeled_scans_differ_in_direction():
    grids = [Grid(SIZE, origin=ORIGIN, direction=direction) for direction in (LPS, LPS, RPS)]
    with pytest.raises(AmbiguousInputError, match="swap left and right"):
        StorageConvention.from_grids(grids).require_unambiguous(DEFAULT_GRID, ScanSource("scan.nii"))


def test_ambiguous_header_message_keeps_path_and_hint_as_parameters():
    with pytest.raises(AmbiguousInputError) as error_info:
        StorageConvention.from_grids([RPS_GRID]).require_unambiguous(DEFAULT_GRID, ScanSource("scan.nii", 2))
    text = render_message(error_info.value.message, {"SPECIFY_SCAN_HEADER": "Select one."}, {"scan.nii": "Cine"})
    assert text.startswith("The header of frame 2 of Cine contains") and text.endswith(" Select one.")


@pytest.mark.parametrize("spacing", [(4, 1.5, 1.5), (1.5, 4, 1.5), (1.5, 1.5, 1.5)])
def test_labeled_geometry_restores_slices_for_every_plane_and_axis_order(tmp_path, spacing):
    for order, flips in AXIS_ORDERS[::5]:
        image = permute_and_flip_axes(create_image(create_noise(0, (14, 11, 3)), spacing), order, flips)
        intact = read_scan(save_image(image, tmp_path / "a.nrrd"))
        preprocessing = PreprocessingConfig(
            None, "robust", storage_convention=StorageConvention.from_grids([intact.grid])
        )
        for has_geometry in (True, False):
            headerless = Volume(
                intact.voxels, Grid(intact.grid.size, has_geometry=has_geometry, scan_header="labelled")
            )
            expected, restored = (PreprocessedScan(scan, preprocessing) for scan in (intact, headerless))
            assert np.array_equal(restored.get_slices([0, 1]), expected.get_slices([0, 1]))
            measurement_grid = preprocessing.get_measurement_grid(headerless.grid)
            assert measurement_grid.voxel_volume_ml == pytest.approx(intact.grid.voxel_volume_ml)


def test_planner_detects_no_rotation_and_uses_intact_field_of_view_with_labeled_geometry(tmp_path):
    y_flipped_direction = tuple(np.diag((1, -1, 1)).ravel().tolist())
    scan = np.zeros((4, 48, 48), np.int16)
    scan[:, 2:16, 8:40] = 300
    scan[:, 2:40, 20:28] = 500
    label = np.zeros(scan.shape, np.uint8)
    label[1:3, 6:12, 10:17] = 1
    scan[label == 1] = 900
    for seed in range(5):
        for name, array in ((f"{seed}.nrrd", scan + create_noise(seed, scan.shape) // 50), (f"{seed}_gt.nrrd", label)):
            image = (
                create_image(array, SPACING, direction=y_flipped_direction)
                if seed < 3
                else sitk.GetImageFromArray(array)
            )
            save_image(image, tmp_path / name)
    derived_settings = derive_settings(
        load_recipe("auto"), api.check(tmp_path, scan_header="labelled"), Runtime(torch.device("cpu"))
    )
    assert not derived_settings.inference_config.use_rotations
    assert derived_settings.reference_statistics.min_field_of_view_mm == (16, 96, 96)


@pytest.fixture(scope="module")
def mirrored_run(tmp_path_factory):
    """A training run on scans that are stored with the x axis flipped."""
    directory = tmp_path_factory.mktemp("mirrored")
    for seed in range(2):
        voxels, labels, grid = create_phantom(seed)
        for name, array in ((f"{seed}.nrrd", voxels), (f"{seed}_gt.nrrd", labels)):
            save_image(create_image(array, grid.spacing, direction=RPS), directory / "data" / name)
    settings = SMALL_SETTINGS | {"size": None, "window": 48}
    return api.train(directory / "data", out=directory / "run", steps=30, settings=settings, device="cpu")


@pytest.mark.parametrize("writer", ["itk", "nibabel", "no orientation"])
def test_segment_requires_scan_header_for_lost_header_and_then_matches_original(mirrored_run, tmp_path, writer):
    voxels, _, grid = create_phantom(9)
    intact_path = save_image(create_image(voxels, grid.spacing, direction=RPS), tmp_path / "in" / "intact.nii.gz")
    headerless_path = tmp_path / "in" / "lost.nii.gz"
    if writer == "itk":
        save_image(sitk.GetImageFromArray(voxels), headerless_path)
    else:
        nibabel.Nifti1Image(voxels.T, np.eye(4) if writer == "nibabel" else None).to_filename(headerless_path)
    with pytest.raises(api.InputError, match=r"lost\.nii\.gz.*swap left and right.*--scan-header"):
        api.segment(mirrored_run.model, tmp_path / "in", out=tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").glob("*.gz")] == ["intact.nii.gz"]

    results = api.segment(mirrored_run.model, tmp_path / "in", out=tmp_path / "out", scan_header="labelled")
    expected_labels = load_voxel_array(results[intact_path])
    assert expected_labels.any()
    assert np.array_equal(load_voxel_array(results[headerless_path]), expected_labels)


def test_segmentation_of_1_mm_scan_is_independent_of_origin(mirrored_run, tmp_path):
    voxels = create_phantom(9)[0]
    for name, origin, direction in (("a", (5, 0, 0), RPS), ("b", (0, 0, 0), RPS), ("c", (5, 0, 0), LPS)):
        save_image(create_image(voxels, (1, 1, 1), origin, direction), tmp_path / "in" / f"{name}.nrrd")
    results = api.segment(mirrored_run.model, tmp_path / "in", out=tmp_path)
    shifted_labels, origin_labels, lps_labels = (load_voxel_array(path) for path in results.values())
    assert shifted_labels.any() and np.array_equal(origin_labels, shifted_labels)
    default_header_path = save_image(sitk.GetImageFromArray(voxels), tmp_path / "blank" / "d.nrrd")
    results = api.segment(mirrored_run.model, default_header_path, out=tmp_path, scan_header="stated")
    assert np.array_equal(load_voxel_array(results[default_header_path]), lps_labels)


@pytest.mark.parametrize("version", [1, 2, 4])
def test_legacy_model_requires_scan_header_and_warns_that_flips_are_not_restored(tmp_path, version):
    scan = save_image(sitk.GetImageFromArray(create_phantom(9)[0]), tmp_path / "scan.nrrd")
    events = []
    model = REPOSITORY_ROOT / f"Testing/stored/version{version}/model.safetensors"
    with pytest.raises(api.InputError, match=r"swap left and right.*--scan-header.*too old"):
        api.segment(model, scan, out=tmp_path / "out")
    api.segment(model, scan, out=tmp_path / "out", scan_header="labelled", on_event=events.append)
    assert any("may have left and right swapped" in event.message for event in events)


def test_check_reports_labeled_scan_with_lost_header(tmp_path):
    for seed in range(3):
        voxels, labels, grid = create_phantom(seed)
        for name, array in ((f"{seed}.nrrd", voxels), (f"{seed}_gt.nrrd", labels)):
            image = sitk.GetImageFromArray(array) if seed == 0 else create_image(array, grid.spacing, direction=RPS)
            save_image(image, tmp_path / name)
    assert [(finding.code, finding.case) for finding in api.check(tmp_path).errors] == [("scan-header", "0")]
    assert get_finding_codes(api.check(tmp_path, scan_header="labelled")) == []
