"""Resolution of a recipe's settings to the explicit modes and sizes that training reads."""

import math
from dataclasses import dataclass
from enum import Enum, auto

from dcclnet_core.config.recipe import Recipe
from dcclnet_core.networks.architecture import Architecture
from dcclnet_core.planning.network_3d import create_architecture_3d


class SamplerKind(Enum):
    """Names the batch samplers."""

    SLICE = auto()
    """Every slice once per epoch, with the paper's augmentation."""
    PATCH = auto()
    """Patches with foreground oversampling."""


class TeacherKind(Enum):
    """Names the ways in which the EMA teacher provides targets for unlabeled scans."""

    NONE = auto()
    CONSISTENCY = auto()
    """The consistency loss of Eq. 3, on unlabeled patches."""
    PSEUDO_LABELS = auto()
    """Pseudo-labels of whole scans."""


@dataclass(frozen=True)
class TrainingSetup:
    """Holds the resolved modes and sizes of a run. It is not stored, but resolved again when a plan is loaded."""

    architecture: Architecture
    sampler_kind: SamplerKind
    teacher_kind: TeacherKind
    uses_hard_negative_mining: bool
    patch_size: tuple[int, ...]
    """The size in pixels along each spatial axis."""
    labeled_patch_count: int
    """The patches per step that have a label or a pseudo-label."""
    unlabeled_patch_count: int
    """The patches per step for the consistency and cross-teaching losses. It is 0 if none of them is enabled."""

    @property
    def batch_size(self) -> int:
        """The total number of patches per step."""
        return self.labeled_patch_count + self.unlabeled_patch_count

    @property
    def patch_pixel_count(self) -> int:
        """The number of pixels in one patch."""
        return math.prod(self.patch_size)


def resolve_training_setup(
    recipe: Recipe, channel_count: int, class_count: int, anisotropy: float | None = None
) -> TrainingSetup:
    """Resolve the modes that a recipe's settings imply.

    Args:
        recipe: A recipe in which `window` or `size` is set.
        channel_count: The number of input channels of the network.
        class_count: The number of classes, including the background.
        anisotropy: The slice spacing of a 3D network's input, divided by its pixel spacing.

    Returns:
        The resolved values.
    """
    patch_size: tuple[int, ...] = (recipe.patch_size, recipe.patch_size)
    if recipe.spatial_dims == 3:
        assert anisotropy and recipe.window_depth, "the planner must set `anisotropy` and `window_depth` first"
        architecture = create_architecture_3d(channel_count, class_count, anisotropy)
        patch_size = (recipe.window_depth, *patch_size)
    elif recipe.widths:
        architecture = Architecture(channel_count, class_count, recipe.widths, recipe.dropout)
    else:
        architecture = Architecture.create_mobilenet_unet(channel_count, class_count)
    sampler_kind = resolve_sampler_kind(recipe)
    teacher_kind = resolve_teacher_kind(recipe)
    uses_unlabeled_patches = recipe.aux_decoders or recipe.vit or teacher_kind is TeacherKind.CONSISTENCY
    return TrainingSetup(
        architecture=architecture,
        sampler_kind=sampler_kind,
        teacher_kind=teacher_kind,
        uses_hard_negative_mining=recipe.hard_negatives and sampler_kind is SamplerKind.PATCH,
        patch_size=patch_size,
        labeled_patch_count=recipe.labeled_patch_count,
        unlabeled_patch_count=recipe.unlabeled_batch if uses_unlabeled_patches else 0,
    )


def resolve_sampler_kind(recipe: Recipe) -> SamplerKind:
    """Return the slice sampler if `recipe` sets both `size` and `flip_probability`, and else the patch sampler."""
    return SamplerKind.SLICE if recipe.uses_slice_sampler else SamplerKind.PATCH


def resolve_teacher_kind(recipe: Recipe) -> TeacherKind:
    """Return the kind of teacher that `recipe` selects. Only the patch sampler supports pseudo-labels."""
    if not recipe.teacher:
        return TeacherKind.NONE
    if recipe.teacher_labels and resolve_sampler_kind(recipe) is SamplerKind.PATCH:
        return TeacherKind.PSEUDO_LABELS
    return TeacherKind.CONSISTENCY
