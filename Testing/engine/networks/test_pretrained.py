import os
import re

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from dcclnet_core.config.pretrained import MOBILENET_WEIGHTS, SWIN_WEIGHTS
from dcclnet_core.errors import InputError
from dcclnet_core.networks.mobilenet_unet import MobileNetEncoder
from dcclnet_core.networks.pretrained import fetch_imagenet_weights, load_encoder_weights, load_swin_t_weights
from dcclnet_core.networks.swin_unet import SwinUNet
from dcclnet_core.storage.run_directory import RunDirectory
from dcclnet_core.training.callbacks.checkpoint import load_checkpoint

from support import TINY_CLI_OPTIONS, run_python


@pytest.fixture(scope="module")
def weights_path():
    try:
        return fetch_imagenet_weights(SWIN_WEIGHTS, print)
    except InputError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


def test_load_swin_t_weights_initializes_encoder_and_decoder_blocks(weights_path):
    network = SwinUNet(1, 4)
    imagenet_state = load_file(weights_path)
    initial_state = {name: weight.clone() for name, weight in network.state_dict().items()}
    load_swin_t_weights(network, weights_path)
    unchanged_modules = set()
    for name, weight in network.state_dict().items():
        if name.startswith("encoder."):
            source_key = name.removeprefix("encoder.")
            # The published file stores each patch merging layer in the preceding stage.
            if "layers.0.downsample.reduction.weight" in imagenet_state:
                source_key = re.sub(r"(\d)(?=\.downsample)", lambda match: str(int(match[1]) - 1), source_key)
            assert torch.equal(weight, imagenet_state[source_key]), name
        elif ".blocks." in name:
            assert torch.equal(weight, imagenet_state[name.replace("decoder.", "layers.")]), name
        else:
            assert torch.equal(weight, initial_state[name]), name
            unchanged_modules.add(re.sub(r"\.\d|\.weight|\.bias", "", name))
    assert unchanged_modules == {
        "decoder.expand",
        "decoder.norm",
        "decoder.join",
        "norm",
        "head.expand",
        "head.norm",
        "head.classify",
    }


def test_fetch_imagenet_weights_reuses_cached_file(weights_path):
    messages = []
    assert fetch_imagenet_weights(SWIN_WEIGHTS, messages.append) == weights_path
    assert messages == []


def test_vit_weights_file_initializes_run_and_its_path_is_not_stored_in_model(weights_path, train_tiny_model, tmp_path):
    imagenet_state = load_file(weights_path)
    torch.save({"model": imagenet_state}, tmp_path / "private-name.pth")
    settings = {"vit": True, "vit_weights": tmp_path / "private-name.pth", "learning_rate": 0}
    result = train_tiny_model(steps=1, settings=settings | {"labeled_batch": 1, "unlabeled_batch": 1})
    networks = load_checkpoint(RunDirectory(tmp_path / "run"), print)["learner"]["networks"]
    assert torch.equal(
        networks["vit.decoder.2.blocks.1.mlp.fc1.weight"], imagenet_state["layers.2.blocks.1.mlp.fc1.weight"]
    )
    assert b"private-name" not in result.model.read_bytes()


def test_load_swin_t_weights_rejects_incompatible_files(tmp_path):
    save_file({"conv1.weight": torch.zeros(3)}, tmp_path / "resnet.safetensors")
    (tmp_path / "page.pth").write_text("<html>Sign in</html>")
    network = SwinUNet(1, 2)
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="does not hold readable Swin-T weights"):
            load_swin_t_weights(network, path)


def test_offline_vit_training_fails_and_names_both_vit_weights_alternatives(phantom_dataset, tmp_path):
    arguments = [phantom_dataset, "--out", tmp_path / "run", "--steps", 1, *TINY_CLI_OPTIONS, "vit=true"]
    status, output = run_python(
        "-m", "dcclnet_core.train", *arguments, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path / "empty")
    )
    assert status == 2
    assert "vit_weights=FILE" in output and "vit_weights=random" in output and "Traceback" not in output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("channel_count", [1, 5])
def test_mobilenet_encoder_matches_timm_on_grayscale_input(tmp_path, channel_count):
    timm_model = timm.create_model(MOBILENET_WEIGHTS.model_name).eval()
    encoder = MobileNetEncoder(channel_count).eval()
    # With identical R, G and B kernels, the result does not depend on how they are distributed over the channels.
    timm_model.conv_stem.weight.data[:] = timm_model.conv_stem.weight.data[:, :1]
    save_file(timm_model.state_dict(), tmp_path / "weights.safetensors")
    load_encoder_weights(encoder, tmp_path / "weights.safetensors")
    gray_image = torch.rand(1, 1, 64, 64)
    expected = timm_model.blocks[:3](timm_model.bn1(timm_model.conv_stem(gray_image.expand(-1, 3, -1, -1))))
    torch.testing.assert_close(
        encoder(gray_image.expand(-1, channel_count, -1, -1))[-1], expected, rtol=1e-3, atol=1e-4
    )


def test_mobilenet_encoder_state_dict_has_timm_key_order():
    """Checkpoints store the optimizer state by parameter index."""
    expected_keys = [
        name
        for name in timm.create_model(MOBILENET_WEIGHTS.model_name).state_dict()
        if re.match(r"conv_stem|bn1|blocks.[012]", name)
    ]
    assert list(MobileNetEncoder(3).state_dict()) == expected_keys
