"""Test-time augmentation (TTA), and the stored record that combines its settings with those of post-processing."""

from dataclasses import dataclass
from typing import NamedTuple

from dcclnet_core.inference.postprocessing import PostprocessingConfig
from dcclnet_core.utils.codec import stored_keys, stored_options


class TTATransform(NamedTuple):
    """Describes an optional left-right flip, followed by `rotation_count` rotations by 90 degrees."""

    rotation_count: int
    is_flipped: bool


IDENTITY_TRANSFORM = TTATransform(0, False)


@dataclass(frozen=True)
class TTAConfig:
    """Names the symmetries that the network was trained with, and that inference can therefore average over."""

    use_flips: bool = False
    use_rotations: bool = False

    @property
    def transforms(self) -> list[TTATransform]:
        """The one, two or four transforms to average over, starting with the identity."""
        if self.use_rotations:
            return [TTATransform(count, self.use_flips and count % 2 == 1) for count in range(4)]
        if self.use_flips:
            return [IDENTITY_TRANSFORM, TTATransform(0, True)]
        return [IDENTITY_TRANSFORM]


@stored_options(required_keys=("mirrors", "turns", "smallest_pieces"), ignore_unknown_keys=True)
@stored_keys(use_flips="mirrors", use_rotations="turns", min_component_volumes="smallest_pieces")
@dataclass(frozen=True)
class InferenceConfig:
    """Holds the fields of `TTAConfig` and `PostprocessingConfig` as the flat record that plans and models store."""

    use_flips: bool = False
    use_rotations: bool = False
    min_component_volumes: tuple[float | None, ...] = ()

    @property
    def tta(self) -> TTAConfig:
        """The test-time augmentation settings."""
        return TTAConfig(self.use_flips, self.use_rotations)

    @property
    def postprocessing(self) -> PostprocessingConfig:
        """The post-processing settings."""
        return PostprocessingConfig(self.min_component_volumes)
