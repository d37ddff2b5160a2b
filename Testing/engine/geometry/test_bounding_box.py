"""Bounding boxes of label volumes."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage

from dcclnet_core.geometry.bounding_box import find_bounding_box, find_bounding_boxes_by_value


@given(arrays(np.uint8, array_shapes(min_dims=3, max_dims=3), elements=st.sampled_from([0, 1, 7, 255])))
def test_bounding_boxes_match_scipy(labels):
    expected = {value: box for value, box in enumerate(ndimage.find_objects(labels, 255), 1) if box}
    assert find_bounding_boxes_by_value(labels) == expected
    (expected_foreground_box,) = ndimage.find_objects((labels > 0).astype(np.uint8), 1)
    assert find_bounding_box(labels) == (expected_foreground_box or ())
