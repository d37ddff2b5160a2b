"""Slabs, tiles, padding, slice resampling and TTA never move a voxel."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dcclnet_core.inference import sliding_window_inferer
from dcclnet_core.inference.sliding_window_inferer import SlidingWindowInferer
from dcclnet_core.inference.tta import IDENTITY_TRANSFORM, TTAConfig
from dcclnet_core.networks.factory import build_network
from dcclnet_core.planning.network_3d import create_architecture_3d
from dcclnet_core.preprocessing.pipeline import PreprocessingConfig, SliceSource
from dcclnet_core.runtime.device import Runtime

PREPROCESSING = PreprocessingConfig(None, "robust", target_spacing_mm=1, anisotropy=2)


class VoxelThreshold(torch.nn.Module):
    """Predicts class 1 where the input exceeds 0.5, and records the shape of each window."""

    stride = 16

    def __init__(self):
        super().__init__()
        self.window_shapes = []

    def forward(self, images):
        self.window_shapes.append(images.shape[2:])
        return torch.cat([torch.zeros_like(images), 20 * (images - 0.5)], dim=1)


def create_source(volume, slice_spacing_mm):
    images = volume[:, None].astype(np.float32)
    return SliceSource(lambda indices: images[indices], len(volume), volume.shape[1:], slice_spacing_mm)


def create_inferer(**tta_options):
    return SlidingWindowInferer(PREPROCESSING, TTAConfig(**tta_options), Runtime(torch.device("cpu")))


@given(
    shape=st.tuples(st.integers(1, 60), st.integers(1, 130), st.integers(1, 130)),
    use_flips=st.booleans(),
    use_rotations=st.booleans(),
    slice_stride=st.sampled_from([1, 7]),
)
def test_voxelwise_network_reproduces_its_input(shape, use_flips, use_rotations, slice_stride):
    mask = np.random.default_rng(0).random(shape) < 0.3
    network, slice_indices = VoxelThreshold(), range(0, shape[0], slice_stride)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sliding_window_inferer, "_MAX_TILE_WIDTH", 48)
        patch.setattr(sliding_window_inferer, "_VOXELS_PER_SLAB", 1)
        inferer = create_inferer(use_flips=use_flips, use_rotations=use_rotations)
        labels, _ = inferer.predict_labels(network, create_source(mask, 2), shape[1:], slice_indices)
    assert np.array_equal(labels, mask[::slice_stride])
    assert all(depth % 8 == height % 16 == width % 16 == 0 for depth, height, width in network.window_shapes)
    assert np.all(np.max(network.window_shapes, axis=0) <= (32, 112, 112))


@given(slice_spacing_mm=st.floats(0.3, 8), slice_count=st.integers(40, 250))
def test_resampling_across_slices_does_not_shift_a_ramp(slice_spacing_mm, slice_count):
    ramp = np.arange(slice_count)[:, None, None] * np.ones((4, 4))
    batches = create_inferer().iterate_logits(
        VoxelThreshold(), create_source(ramp, slice_spacing_mm), range(slice_count), [IDENTITY_TRANSFORM], 9
    )
    errors = (torch.cat(list(batches))[:, 1].numpy() / 20 + 0.5 - ramp)[4:-4]
    assert np.abs(errors).max() <= 0.501  # the nearest slice is at most half a slice from its plane


def test_window_depth_follows_the_physical_extent():
    networks = {spacing_mm: VoxelThreshold() for spacing_mm in (0.5, 2, 4)}
    for spacing_mm, network in networks.items():
        source = create_source(np.zeros((int(96 / spacing_mm), 48, 48)), spacing_mm)
        create_inferer().predict_labels(network, source, (48, 48))
    assert all(network.window_shapes == [(48, 48, 48)] for network in networks.values())


def test_tiled_logits_approximate_those_of_the_whole_volume(monkeypatch):
    torch.manual_seed(0)
    network = build_network(create_architecture_3d(1, 3, 2)).eval()
    source = create_source(np.random.default_rng(0).normal(size=(24, 128, 48)), 2)

    def compute_logits():
        return next(create_inferer().iterate_logits(network, source, range(24), [IDENTITY_TRANSFORM], 24))

    expected = compute_logits()
    monkeypatch.setattr(sliding_window_inferer, "_MAX_TILE_WIDTH", 32)
    assert (compute_logits() - expected).std() < 0.01 * expected[:, 1:].std()
