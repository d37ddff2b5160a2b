"""Logit adjustment against confirmation bias, which would make pseudo-labels grow or shrink in each round."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_GAIN = 1.5
_MAX_LOG_GROWTH = 0.3
_MIN_LOGIT_OFFSET = -1  # shrinkage may be a false positive disappearing, so its correction is limited


class LogitAdjuster:
    """Maintains an offset per class that holds its mean volume at that of the same scans' first pseudo-labels.

    Attributes:
        logit_offsets: [K] values to subtract from the teacher's logits. The background's offset is always 0.
    """

    def __init__(self, class_count: int) -> None:
        self.logit_offsets = np.zeros(class_count, np.float32)
        self._initial_voxel_counts: dict[int, list[int]] = {}

    def update_offsets(self, case_index: int, voxel_counts: NDArray[np.int64], *, is_accepted: bool) -> None:
        """Update the offsets from a new pseudo-label.

        Args:
            case_index: Identifies the scan.
            voxel_counts: [K] voxels of each class in the pseudo-label. Index 0, the background, is ignored.
            is_accepted: Whether the pseudo-label is used for training. A scan's first accepted one is its reference.
        """
        initial_counts = self._initial_voxel_counts.get(case_index)
        if initial_counts:
            log_growth = np.log(voxel_counts.clip(1) / np.maximum(initial_counts, 1))
            log_growth = log_growth.clip(-_MAX_LOG_GROWTH, _MAX_LOG_GROWTH)
            self.logit_offsets[1:] = (self.logit_offsets + _GAIN * log_growth)[1:].clip(_MIN_LOGIT_OFFSET)
        elif is_accepted:
            self._initial_voxel_counts[case_index] = voxel_counts.tolist()

    def state_dict(self) -> dict[str, Any]:
        """Return the offsets and the reference volumes under their checkpoint keys."""
        return {"handicaps": self.logit_offsets.tolist(), "first_sizes": self._initial_voxel_counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        self.logit_offsets[:] = state["handicaps"]
        self._initial_voxel_counts = state["first_sizes"]
