"""Ranking by expected error, and selection of representative scans."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dcclnet_core.active_learning.ranking import rank_by_expected_error, select_representative_scans


def normalize_rows(vectors):
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


@given(st.integers(0, 10_000), st.integers(1, 30))
def test_ranking_is_permutation_with_largest_error_first(seed, count):
    rng = np.random.default_rng(seed)
    errors = rng.random(count).tolist()
    patients = rng.integers(0, 5, count).astype(str).tolist()
    order = rank_by_expected_error(errors, patients, normalize_rows(rng.normal(size=(count, 6))))
    assert sorted(order) == list(range(count))
    assert order[0] == np.argmax(errors)


def test_ranking_penalizes_same_patient_and_similar_thumbnails():
    assert rank_by_expected_error([0.3, 0.29, 0.2], ["a", "a", "b"], normalize_rows(np.eye(3))) == [0, 2, 1]
    assert rank_by_expected_error([0.3, 0.29, 0.25], ["a", "b", "c"], normalize_rows(np.eye(3)[[0, 0, 1]])) == [0, 2, 1]


def test_selection_covers_each_unlabeled_cluster():
    cluster_ids = np.repeat([0, 1, 2], [6, 4, 2])
    thumbnails = normalize_rows(np.eye(8)[cluster_ids] + np.random.default_rng(0).normal(0, 0.05, (12, 8)))
    patients = list("abcdefghijkl")
    assert cluster_ids[select_representative_scans(patients, thumbnails, [False] * 12, 3)].tolist() == [0, 1, 2]
    assert cluster_ids[select_representative_scans(patients, thumbnails, [True] + [False] * 11, 2)].tolist() == [1, 2]
