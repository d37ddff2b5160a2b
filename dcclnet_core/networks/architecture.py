"""The description of a segmentation network, from which `build_network` creates it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from dcclnet_core.utils.codec import decode, stored_keys, stored_options


class ArchitectureName(StrEnum):
    """Names the segmentation networks."""

    UNET = "unet"
    """The paper's UNet."""
    MOBILENET_UNET = "mobilenet_unet"
    """A lightweight UNet with a MobileNetV4 encoder."""
    UNET_3D = "unet_3d"
    """A small 3D UNet that starts from random weights."""


@stored_options(ignore_unknown_keys=True, keys_omitted_at_default=("spatial_dims", "slice_strides", "kernel_depths"))
@stored_keys(
    "widths",
    "dropout",
    "spatial_dims",
    "slice_strides",
    "kernel_depths",
    channel_count="channels",
    class_count="classes",
    name=None,
)
@dataclass(frozen=True)
class Architecture:
    """Describes a network. The defaults of `name` and `spatial_dims` are those of the paper's UNet."""

    channel_count: int
    class_count: int
    """The number of classes, including the background."""
    widths: tuple[int, ...]
    """The channels at each level. The MobileNet UNet has fixed widths, and stores none."""
    dropout: tuple[float, ...]
    """The dropout rate at each encoder level in `widths`."""
    name: ArchitectureName = ArchitectureName.UNET
    spatial_dims: int = 2
    slice_strides: tuple[int, ...] = ()
    """The stride across slices at each level of a 3D network."""
    kernel_depths: tuple[int, ...] = ()
    """The kernel size across slices at each level of a 3D network."""

    @classmethod
    def create_mobilenet_unet(cls, channel_count: int, class_count: int) -> "Architecture":
        """Describe the MobileNet UNet for `channel_count` input channels and `class_count` classes."""
        return cls(channel_count, class_count, widths=(), dropout=(), name=ArchitectureName.MOBILENET_UNET)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Architecture":
        """Decode `stored`. Model files store no name, and mark the MobileNet UNet by empty `widths`."""
        architecture = decode(cls, stored)
        if architecture.spatial_dims == 3:
            return replace(architecture, name=ArchitectureName.UNET_3D)
        return architecture if architecture.widths else replace(architecture, name=ArchitectureName.MOBILENET_UNET)

    def has_same_layout(self, other: "Architecture") -> bool:
        """Return whether the weights of `other` have the same shapes, except for the number of classes."""
        return replace(other, class_count=self.class_count, dropout=self.dropout) == self

    def format_layout(self) -> str:
        """Describe the name, the widths and the input channels, for error messages."""
        widths_text = f", widths {list(self.widths)}" if self.widths else ""
        strides_text = f", slice strides {list(self.slice_strides)}" if self.slice_strides else ""
        return f"{self.name}{widths_text}{strides_text}, input channels {self.channel_count}"
