"""Slice resizing and intensity normalization."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dcclnet_core.geometry.grid import Grid
from dcclnet_core.io.image_reader import Volume
from dcclnet_core.preprocessing.pipeline import PreprocessedScan, PreprocessingConfig, resize_nearest

from support import create_noise


@given(st.integers(1, 64), st.integers(1, 64))
def test_resize_nearest_upsampling_round_trip_is_exact(rows, columns):
    pixels = create_noise(1, (2, rows, columns))
    assert np.array_equal(resize_nearest(resize_nearest(pixels, (64, 64)), (rows, columns)), pixels)


def test_resize_nearest_downsampling_round_trip_is_unbiased():
    ramp = np.arange(517)[None, :]
    assert abs((resize_nearest(resize_nearest(ramp, (1, 224)), (1, 517)) - ramp).mean()) < 0.05


def test_minmax_normalization_spans_unit_range_and_percentile_ignores_outlier():
    def normalize_voxels(voxels, intensity):
        return PreprocessedScan(Volume(voxels, Grid((32, 32, 4))), PreprocessingConfig(32, intensity)).get_slices(
            range(4)
        )[:, 0]

    voxels = create_noise(0, (4, 32, 32)).astype(np.float32) - 300
    outlier_voxels = voxels.copy()
    outlier_voxels[0, 0, 0] = 1e9
    assert normalize_voxels(voxels, "minmax") == pytest.approx((voxels - voxels.min()) / np.ptp(voxels))
    assert normalize_voxels(outlier_voxels, "percentile")[1:] == pytest.approx(
        normalize_voxels(voxels, "percentile")[1:], abs=0.01
    )
