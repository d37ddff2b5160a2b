"""Identifiers of the pretrained ImageNet weights that initialize the networks."""

from typing import NamedTuple


class PretrainedWeights(NamedTuple):
    """Describes one pretrained weights file."""

    setting_name: str
    """The recipe setting that selects the source of these weights."""
    display_name: str
    model_name: str
    """The model's name in timm, which is also its repository name under `timm/` on the Hugging Face Hub."""
    size_megabytes: int

    @property
    def file_name(self) -> str:
        """Return the name of the local copy in Slicer's weights directory."""
        return f"{self.model_name}.safetensors"


MOBILENET_WEIGHTS = PretrainedWeights("encoder_weights", "MobileNetV4", "mobilenetv4_conv_small.e2400_r224_in1k", 15)
SWIN_WEIGHTS = PretrainedWeights("vit_weights", "Swin-T", "swin_tiny_patch4_window7_224.ms_in1k", 114)
PRETRAINED_WEIGHTS = MOBILENET_WEIGHTS, SWIN_WEIGHTS
