import numpy as np
import pytest

from dcclnet_core.training.teacher.logit_adjustment import LogitAdjuster


def test_offsets_restore_initial_volumes_with_a_lower_limit():
    adjuster = LogitAdjuster(4)
    initial_counts = np.array([0, 1000, 1000, 1000])
    for attempt in range(40):
        drift = np.array([0, 0.5, -0.1, -0.5]) if attempt >= 4 else 0
        voxel_counts = np.rint(initial_counts * np.exp(drift - 0.2 * adjuster.logit_offsets)).astype(int)
        adjuster.update_offsets(attempt % 4, voxel_counts, is_accepted=True)
    assert voxel_counts[1:3] == pytest.approx(1000, rel=0.02) and adjuster.logit_offsets[[0, 3]].tolist() == [0, -1]


def test_rejected_pseudo_label_sets_no_reference_volume():
    adjuster = LogitAdjuster(2)
    for voxel_count, is_accepted in ((10, False), (1000, True), (1000, True)):
        adjuster.update_offsets(0, np.array([0, voxel_count]), is_accepted=is_accepted)
    assert not adjuster.logit_offsets.any()
