"""Resampling a label to the grid of its scan."""

import numpy as np
import pytest
import SimpleITK as sitk

from dcclnet_core.errors import InputError
from dcclnet_core.geometry.grid import Grid
from dcclnet_core.io.label_reader import read_labels

from support import AXIS_ORDERS, create_box_labels, create_image, permute_and_flip_axes, save_image


def get_image_grid(image):
    return Grid(image.GetSize(), image.GetSpacing(), image.GetOrigin(), image.GetDirection())


def resample_label_to_scan(label_image, tmp_path):
    labels = read_labels(save_image(label_image, tmp_path / "label.nrrd"))
    return labels.resample_to_grid(get_image_grid(create_image(create_box_labels())), tmp_path / "scan.nrrd")


def test_resample_to_grid_handles_every_axis_order(tmp_path):
    for order, flips in AXIS_ORDERS:
        assert np.array_equal(
            resample_label_to_scan(
                permute_and_flip_axes(create_image(create_box_labels()), order, flips), tmp_path
            ).voxels,
            create_box_labels(),
        )


def test_resample_to_grid_handles_rounded_cropped_and_finer_labels(tmp_path):
    rounded = create_image(create_box_labels(), origin=(-12.5001, 30.25, 7.0001))
    cropped = create_image(create_box_labels())[1:12, 2:10, 1:]
    finer = sitk.Expand(create_image(create_box_labels()), (3, 3, 1), sitk.sitkNearestNeighbor)
    for label in (rounded, cropped, finer):
        result = resample_label_to_scan(label, tmp_path)
        assert np.array_equal(result.voxels, create_box_labels()) and not result.outside_fraction


def test_resample_to_grid_reports_outside_fraction(tmp_path):
    padded_label = sitk.ConstantPad(create_image(create_box_labels()), (1, 0, 0), (0, 0, 0))
    padded_label[0, :5, 0] = 1
    assert resample_label_to_scan(padded_label, tmp_path).outside_fraction == pytest.approx(5 / (48 + 27 + 5))


@pytest.mark.parametrize(
    "label",
    [
        pytest.param(sitk.GetImageFromArray(create_box_labels()), id="header-reset"),
        pytest.param(sitk.GetImageFromArray(create_box_labels().T.copy()), id="header-reset-and-transposed"),
        pytest.param(create_image(create_box_labels(), origin=(-11.7, 30.25, 7)), id="shifted-one-voxel"),
        pytest.param(create_image(create_box_labels()[1:], origin=(300, 0, 0)), id="no-overlap"),
    ],
)
def test_resample_to_grid_rejects_misaligned_label(label, tmp_path):
    with pytest.raises(InputError, match=r"label\.nrrd is not aligned with .*scan\.nrrd"):
        resample_label_to_scan(label, tmp_path)
