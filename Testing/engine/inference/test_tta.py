"""Test-time augmentation, against a direct implementation with `flip` and `rot90`."""

import pytest
import torch

from dcclnet_core.inference.slice_inferer import SliceInferer
from dcclnet_core.inference.tta import TTAConfig
from dcclnet_core.networks.architecture import Architecture
from dcclnet_core.networks.factory import build_network
from dcclnet_core.preprocessing.pipeline import PreprocessingConfig, SliceSource
from dcclnet_core.runtime.device import select_runtime


@pytest.mark.parametrize("is_flipped", [False, True])
@pytest.mark.parametrize("rotation_count", range(4))
def test_logits_are_transformed_back_to_the_input_orientation(rotation_count, is_flipped):
    torch.manual_seed(0)
    network, images = build_network(Architecture(2, 3, (4, 8), (0, 0))).eval(), torch.randn(2, 2, 64, 80)
    inferer = SliceInferer(PreprocessingConfig(None, "robust"), TTAConfig(), select_runtime("cpu", "float32"))

    def flip_if_enabled(tensor):
        return tensor.flip(3) if is_flipped else tensor

    expected = flip_if_enabled(
        network(flip_if_enabled(images).rot90(rotation_count, (2, 3))).rot90(-rotation_count, (2, 3))
    )
    source = SliceSource(lambda indices: images.numpy()[indices], 2, (64, 80), 1.0)
    (logits,) = inferer.iterate_logits(network, source, range(2), [(rotation_count, is_flipped)], 2)
    assert torch.allclose(logits, expected, atol=1e-5)
