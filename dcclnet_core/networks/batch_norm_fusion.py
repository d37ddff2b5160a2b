"""Fusion of batch norm into convolutions, for faster inference."""

import copy
from itertools import pairwise

from torch import nn

from dcclnet_core.networks.unet import UNet


def fuse_batch_norm(network: UNet) -> UNet:
    """Return a copy of `network` in evaluation mode, with each batch norm fused into the preceding convolution."""
    fused_network = copy.deepcopy(network).eval()
    for parent in list(fused_network.modules()):
        for (name, module), (next_name, next_module) in pairwise(list(parent.named_children())):
            if isinstance(module, nn.Conv2d | nn.Conv3d) and isinstance(next_module, nn.BatchNorm2d | nn.BatchNorm3d):
                setattr(parent, name, nn.utils.fuse_conv_bn_eval(module, next_module))
                setattr(parent, next_name, nn.Identity())
    return fused_network
