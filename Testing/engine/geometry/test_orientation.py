"""Canonical slice orientation."""

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from dcclnet_core.geometry.grid import Grid
from dcclnet_core.geometry.orientation import Orientation

from support import AXIS_ORDERS, create_image, create_noise, permute_and_flip_axes

rotations = st.builds(
    lambda *angles: sitk.Euler3DTransform((0, 0, 0), *angles).GetMatrix(),
    *[st.floats(-3.2, 3.2) | st.sampled_from([0, np.pi / 4, np.pi / 2])] * 3,
)
spacings = st.sampled_from([(1, 1, 1), (0.7, 0.9, 5), (4, 1, 1), (0.8, 0.8, 0.5), (3, 3, 1)])
shapes = st.tuples(st.integers(1, 9), st.integers(2, 9), st.integers(2, 13))


def get_image_grid(image):
    return Grid(image.GetSize(), image.GetSpacing(), image.GetOrigin(), image.GetDirection())


@given(rotations, spacings, shapes)
def test_orientation_is_invariant_and_invertible_for_all_48_axis_orders(direction, spacing, shape):
    scan = create_image(create_noise(0, shape), spacing, direction=direction)
    expected = Orientation.from_grid(get_image_grid(scan)).apply(sitk.GetArrayFromImage(scan))
    for order, flips in AXIS_ORDERS:
        reoriented_scan = permute_and_flip_axes(scan, order, flips)
        orientation = Orientation.from_grid(get_image_grid(reoriented_scan))
        voxels = sitk.GetArrayFromImage(reoriented_scan)
        assert np.array_equal(orientation.apply(voxels), expected)
        assert np.array_equal(orientation.apply_inverse(expected), voxels)


@pytest.mark.parametrize(
    ("spacing", "expected_slice_count"), [((1, 1, 4), 5), ((4, 1, 1), 14), ((1, 4, 1), 11), ((1, 1, 0.5), 5)]
)
def test_orientation_slices_in_acquisition_plane(spacing, expected_slice_count):
    assert (
        len(Orientation.from_grid(get_image_grid(create_image(create_noise(0), spacing))).apply(create_noise(0)))
        == expected_slice_count
    )
