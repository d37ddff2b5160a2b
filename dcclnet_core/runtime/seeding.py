"""Seeding. Every random draw is determined by the run's seed, a stream, and a counter such as the step."""

from enum import IntEnum

import numpy as np
import torch


class RandomStream(IntEnum):
    """Names the independent random streams. The values are part of every seed and must not change."""

    NETWORK_INITIALIZATION = 0
    NETWORK_NOISE = 1
    LABELED_ORDER = 2
    UNLABELED_ORDER = 3
    PATCHES = 4
    AUGMENTATION = 5
    PSEUDO_LABELING = 6
    HARD_NEGATIVES = 7


def create_rng(seed: int, stream: RandomStream, counter: int = 0) -> np.random.Generator:
    """Create the NumPy generator for the run's `seed`, `stream` and `counter`."""
    return np.random.default_rng((seed, int(stream), counter))


def seed_torch(device: torch.device, seed: int, stream: RandomStream, counter: int = 0) -> None:
    """Seed torch's global generator for `device` from the run's `seed`, `stream` and `counter`."""
    torch_seed = int(create_rng(seed, stream, counter).integers(2**63))
    if device.type == "cpu":
        # torch.manual_seed would also queue a call for CUDA each step, and the queue is never emptied.
        torch.default_generator.manual_seed(torch_seed)
    elif device.type == "cuda":
        torch.cuda.manual_seed_all(torch_seed)
    else:
        torch.mps.manual_seed(torch_seed)
