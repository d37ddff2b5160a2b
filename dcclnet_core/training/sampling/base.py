"""The training batch, and the interface of a batch sampler."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from dcclnet_core.data.cache import CachedCase


@dataclass(frozen=True)
class Batch:
    """Holds the augmented patches of one step, on the training device."""

    images: Tensor
    """[B, C, H, W] or [B, C, D, H, W]: the L labeled patches, followed by the unlabeled ones."""
    labels: Tensor
    """[L, H, W] or [L, D, H, W]: class indices, or `IGNORE_INDEX`."""
    annotated_classes: Tensor | None
    """[L, K]: the classes annotated in each labeled patch's scan. None if every scan of the run has all of them."""
    cases: Sequence[CachedCase] = ()
    """The source scan of each patch."""


class Sampler(Protocol):
    """Produces the batch of each step."""

    def sample_batch(self, step: int) -> Batch:
        """Return the batch of `step`.

        Shapes must be the same at every step, for CUDA graphs. Random draws must be derived from the run's seed and
        `step`, so that a resumed run gets the same batches.
        """


def are_all_classes_annotated(labeled_cases: Sequence[CachedCase]) -> bool:
    """Return whether every class is annotated in every one of `labeled_cases`."""
    return all(case.annotated_classes.all() for case in labeled_cases)
