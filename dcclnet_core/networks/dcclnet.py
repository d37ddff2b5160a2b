"""DCCLNet: all networks that are trained together, as in the paper's Figure 1."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING

from torch import Tensor, nn

from dcclnet_core.config.pretrained import MOBILENET_WEIGHTS, SWIN_WEIGHTS, PretrainedWeights
from dcclnet_core.config.recipe import Recipe
from dcclnet_core.networks.architecture import Architecture
from dcclnet_core.networks.dropout import Dropout
from dcclnet_core.networks.factory import build_network
from dcclnet_core.networks.perturbations import AuxiliaryDecoder, FeatureDrop, FeatureNoise
from dcclnet_core.networks.stored_keys import StoredKeyModule

if TYPE_CHECKING:
    from dcclnet_core.networks.swin_unet import SwinUNet


@dataclass(frozen=True)
class Logits:
    """Holds the [N, K, ...] output of each network. A disabled network has None or an empty sequence."""

    unet: Tensor
    """The UNet's logits for the whole batch: the labeled patches, then the unlabeled ones."""
    vit: Tensor | None = None
    """The Swin-UNet's logits for the whole batch."""
    aux: Sequence[Tensor] = ()
    """Each auxiliary decoder's logits for the unlabeled patches."""
    teacher: Tensor | None = None
    """The EMA teacher's logits for the unlabeled patches."""


class DCCLNet(StoredKeyModule):
    """Holds the UNet, its auxiliary decoders, its two EMA copies and the Swin-UNet, as one checkpointed module.

    Args:
        recipe: Enables the auxiliary decoders and the Swin-UNet, and gives the perturbation strengths.
        architecture: The architecture of the UNet.
        pretrained_paths: The weights files to initialize the encoders from.
        has_consistency_teacher: Whether to create `teacher`, the EMA copy for Eq. 3.
        has_ema_network: Whether to create `ema_network`, the EMA copy for weight averaging and pseudo-labeling.

    Raises:
        InputError: A file in `pretrained_paths` does not contain the expected weights.
    """

    def __init__(
        self,
        recipe: Recipe,
        architecture: Architecture,
        pretrained_paths: Mapping[PretrainedWeights, Path] = MappingProxyType({}),
        *,
        has_consistency_teacher: bool = True,
        has_ema_network: bool = True,
    ) -> None:
        super().__init__()
        self.unet = build_network(architecture)
        if MOBILENET_WEIGHTS in pretrained_paths:
            from dcclnet_core.networks.pretrained import load_encoder_weights  # imports timm, which takes seconds

            load_encoder_weights(self.unet.encoder, pretrained_paths[MOBILENET_WEIGHTS])
        self.aux = nn.ModuleList(_create_aux_decoders(recipe, architecture) if recipe.aux_decoders else [])
        self.teacher = copy.deepcopy(self.unet).requires_grad_(False) if has_consistency_teacher else None
        self.ema_network = copy.deepcopy(self.unet).requires_grad_(False).eval() if has_ema_network else None
        self.vit = _create_swin_unet(architecture, pretrained_paths.get(SWIN_WEIGHTS)) if recipe.vit else None

    def load_initial_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Load the state dict `weights` into the UNet and its EMA copies."""
        for network in (self.unet, self.teacher, self.ema_network):
            if network is not None:
                network.load_state_dict(weights)

    def forward(self, images: Tensor, labeled_count: int) -> Logits:
        """Run all networks but the EMA copies on `images` [B, C, ...], whose first `labeled_count` are labeled."""
        features = self.unet.encoder(images)
        unlabeled_features = [level[labeled_count:] for level in features]
        return Logits(
            unet=self.unet.decoder(features),
            aux=[decoder(unlabeled_features) for decoder in self.aux],
            vit=None if self.vit is None else self.vit(images),
        )


def _create_aux_decoders(recipe: Recipe, architecture: Architecture) -> list[nn.Module]:
    perturbations = (
        FeatureNoise(recipe.feature_noise),
        FeatureDrop(*recipe.feature_drop),
        Dropout(recipe.feature_dropout),
    )
    return [AuxiliaryDecoder(perturbation, architecture) for perturbation in perturbations]


def _create_swin_unet(architecture: Architecture, weights_path: Path | None) -> "SwinUNet":
    # These modules import timm, which takes seconds that a run without the ViT need not spend.
    from dcclnet_core.networks.pretrained import load_swin_t_weights
    from dcclnet_core.networks.swin_unet import SwinUNet

    network = SwinUNet(architecture.channel_count, architecture.class_count)
    if weights_path:
        load_swin_t_weights(network, weights_path)
    return network
