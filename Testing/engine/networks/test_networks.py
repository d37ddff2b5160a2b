import copy
from dataclasses import replace

import pytest
import torch

from dcclnet_core.config.loader import load_recipe
from dcclnet_core.networks.architecture import Architecture
from dcclnet_core.networks.dcclnet import DCCLNet
from dcclnet_core.networks.dropout import Dropout
from dcclnet_core.networks.factory import build_network
from dcclnet_core.networks.perturbations import FeatureDrop, FeatureNoise, add_input_noise
from dcclnet_core.networks.swin_unet import SwinUNet


def count_parameters(module):
    return sum(weight.numel() for weight in module.parameters())


@pytest.fixture(scope="module")
def paper_networks():
    recipe = load_recipe("paper")
    return DCCLNet(recipe, Architecture(1, 4, recipe.widths, recipe.dropout))


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


def test_parameter_counts_match_the_paper(paper_networks):
    assert count_parameters(paper_networks.unet) == count_parameters(paper_networks.teacher) == 1_813_764
    assert [count_parameters(decoder) for decoder in (paper_networks.unet.decoder, *paper_networks.aux)] == [
        633_300
    ] * 4
    assert count_parameters(paper_networks.unet) + count_parameters(paper_networks.aux) == 3_713_664
    assert count_parameters(paper_networks.vit) == 27_168_420


def test_each_auxiliary_decoder_has_a_different_perturbation(paper_networks):
    assert [type(decoder.perturbation) for decoder in paper_networks.aux] == [FeatureNoise, FeatureDrop, Dropout]


def test_swin_blocks_have_the_expected_shifts_and_drop_path_rates(paper_networks):
    encoder = [block for stage in paper_networks.vit.encoder.layers for block in stage.blocks]
    decoder = [block for stage in paper_networks.vit.decoder for block in stage.blocks]
    rates = [getattr(block.drop_path1, "drop_prob", 0) for block in encoder + decoder]
    assert rates == pytest.approx([0.2 * block / 7 for block in (*range(8), *range(6))])
    assert [block.shift_size[0] for block in encoder + decoder] == [0, 3, 0, 3, 0, 3, 0, 0, 0, 3, 0, 3, 0, 3]


def test_swin_head_matches_the_unfused_computation(paper_networks):
    head, tokens = copy.deepcopy(paper_networks.vit.head), torch.randn(1, 2, 3, 96)
    for weight in head.norm.parameters():
        torch.nn.init.normal_(weight)
    logits = head(tokens)
    for row, column in [(0, 0), (1, 6), (7, 9)]:
        start = 96 * (4 * (row % 4) + column % 4)
        pixel = head.expand.weight[start : start + 96] @ tokens[0, row // 4, column // 4]
        torch.testing.assert_close(logits[0, row, column], head.classifier(head.norm(pixel)))


def test_networks_accept_any_channels_widths_and_slice_size():
    images = torch.rand(1, 2, 40, 56)
    assert build_network(Architecture(2, 3, (5, 7, 6), (0, 0, 0)))(images).shape == (1, 3, 40, 56)
    assert SwinUNet(2, 3)(images).shape == (1, 3, 40, 56)


def test_feature_noise_is_multiplicative_and_shared_by_the_batch():
    features = torch.rand(2, 8, 32, 32) + 1
    factors = FeatureNoise(0.3)(features) / features
    torch.testing.assert_close(factors[0], factors[1])
    assert (factors.min(), factors.max(), factors.mean()) == pytest.approx((0.7, 1.3, 1), abs=0.01)


def test_feature_drop_zeroes_the_most_active_positions():
    # Channel means are 1, 2, 3, 4 in the first image, and ten times that, reversed, in the second.
    first = torch.tensor([[[0.0, 3, 1, 4]], [[2, 1, 5, 4]]])
    features = torch.stack([first, 10 * first.flip(-1)])
    keep_mask = torch.tensor([[1, 1, 0, 0], [0, 0, 1, 1]]).view(2, 1, 1, 4)
    assert torch.equal(FeatureDrop(0.75, 0.75)(features), features * keep_mask)


def test_feature_drop_samples_its_threshold_from_the_range():
    ramp = torch.linspace(0, 1, 1001).view(1, 1, 1, -1)
    thresholds = [FeatureDrop(0.6, 0.9)(ramp).max() for _ in range(300)]
    assert (min(thresholds), max(thresholds)) == pytest.approx((0.6, 0.9), abs=0.01)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("rate", [0.05, 0.3, 0.5])
def test_dropout_is_independent_and_preserves_the_mean(memory_format, rate):
    features = torch.ones(4, 7, 101, 103).contiguous(memory_format=memory_format)[1:].requires_grad_()
    result = Dropout(rate)(features)
    dropped = (result == 0).float()
    assert result.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert dropped.mean() == pytest.approx(rate, abs=0.005)
    for axis in range(4):
        assert (dropped * dropped.roll(1, axis)).mean() == pytest.approx(rate**2, abs=0.005)
    assert torch.equal(torch.autograd.grad(result.sum(), features)[0], result)
    assert Dropout(rate).eval()(features) is features


def test_teacher_noise_is_gaussian_and_clipped():
    noise = add_input_noise(torch.full((200_000,), 0.5), 0.1) - 0.5
    assert (noise.min(), noise.max()) == pytest.approx((-0.2, 0.2))
    assert (noise.abs() < 0.1).float().mean() == pytest.approx(0.6827, abs=0.005)


def test_layout_comparison_ignores_only_classes_and_dropout():
    architecture = Architecture(1, 2, (4, 8), (0, 0))
    assert architecture.has_same_layout(Architecture(1, 5, (4, 8), (0.1, 0.2)))
    for changes in ({"channel_count": 2}, {"widths": (4, 16)}, {"spatial_dims": 3}):
        assert not architecture.has_same_layout(replace(architecture, **changes))
    assert not architecture.has_same_layout(Architecture.create_mobilenet_unet(1, 2))


def test_state_dict_round_trips_under_stored_keys():
    recipe = load_recipe("auto")
    source, target = (DCCLNet(recipe, Architecture.create_mobilenet_unet(1, 2)) for _ in range(2))
    state = source.state_dict()
    target.load_state_dict(state)
    assert "averaged.decoder.stages.0.narrow.0.weight" in state
    torch.testing.assert_close(list(target.parameters()), list(source.parameters()), rtol=0, atol=0)
