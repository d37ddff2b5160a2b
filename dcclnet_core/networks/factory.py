"""Construction of a segmentation network from its architecture."""

from torch import nn

from dcclnet_core.config.recipe import compute_network_stride
from dcclnet_core.networks.architecture import Architecture, ArchitectureName
from dcclnet_core.networks.mobilenet_unet import MobileNetEncoder, PixelShuffleDecoder
from dcclnet_core.networks.unet import Decoder, Encoder, UNet
from dcclnet_core.networks.unet3d import Encoder3d, VoxelShuffleDecoder


def build_network(architecture: Architecture) -> UNet:
    """Create the network that `architecture` names, with weights from torch's global generator."""
    if architecture.name is ArchitectureName.UNET_3D:
        stride = 2 ** len(architecture.widths)
    else:
        stride = compute_network_stride(architecture.widths)
    return UNet(_build_encoder(architecture), build_decoder(architecture), stride)


def build_decoder(architecture: Architecture) -> nn.Module:
    """Create the decoder of `architecture`, with weights from torch's global generator."""
    match architecture.name:
        case ArchitectureName.UNET:
            return Decoder(architecture.widths, architecture.class_count)
        case ArchitectureName.MOBILENET_UNET:
            return PixelShuffleDecoder(architecture.class_count)
        case ArchitectureName.UNET_3D:
            return VoxelShuffleDecoder(architecture)


def _build_encoder(architecture: Architecture) -> nn.Module:
    match architecture.name:
        case ArchitectureName.UNET:
            return Encoder(architecture.channel_count, architecture.widths, architecture.dropout)
        case ArchitectureName.MOBILENET_UNET:
            return MobileNetEncoder(architecture.channel_count)
        case ArchitectureName.UNET_3D:
            return Encoder3d(architecture)
