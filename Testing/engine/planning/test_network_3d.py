import math
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dcclnet_core.networks.batch_norm_fusion import fuse_batch_norm
from dcclnet_core.networks.factory import build_network
from dcclnet_core.planning.network_3d import create_architecture_3d, select_patch_size_3d


@pytest.mark.parametrize(
    ("anisotropy", "slice_strides", "kernel_depths"),
    [(1, (2, 2, 2, 1), (3, 3, 3, 3)), (2, (1, 2, 2, 2), (3, 3, 3, 3)), (6, (1, 1, 1, 2), (1, 3, 3, 3))],
)
def test_thick_slices_get_2d_levels_first(anisotropy, slice_strides, kernel_depths):
    architecture = create_architecture_3d(2, 3, anisotropy)
    assert (architecture.slice_strides, architecture.kernel_depths) == (slice_strides, kernel_depths)
    network, images = build_network(architecture).eval(), torch.randn(1, 2, 16, 32, 48)
    assert network(images).shape == (1, 3, 16, 32, 48)
    torch.testing.assert_close(fuse_batch_norm(network)(images), network(images))


@given(depth=st.floats(0.5, 2000), width=st.integers(64, 128))
def test_patch_is_divisible_by_the_strides_and_bounded(depth, width):
    patch_depth, patch_width = select_patch_size_3d(depth, width, 16)
    assert patch_depth % 8 == patch_width % 16 == 0
    assert 16 * 48 * 48 <= math.prod((patch_depth, patch_width, patch_width)) <= 64 * 48 * 48


def test_voxel_shuffle_places_each_block_at_its_position():
    decoder = build_network(create_architecture_3d(1, 2, 1)).decoder
    decoder.stages, decoder.head = torch.nn.ModuleList(), torch.nn.Identity()
    blocks = torch.arange(16 * 3 * 4 * 5.0).view(1, 16, 3, 4, 5)
    logits = decoder([blocks])
    for block_index, (depth, row, column) in enumerate(product(range(2), repeat=3)):
        assert torch.equal(logits[:, :, depth::2, row::2, column::2], blocks[:, block_index::8])
