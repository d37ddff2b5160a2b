"""Drafts, the review queue and suggestions."""

import numpy as np
import pytest

from dcclnet_core import api, review
from dcclnet_core.data.synthetic import create_phantom, write_phantom
from dcclnet_core.geometry.orientation import Orientation
from dcclnet_core.io.image_reader import read_scan
from dcclnet_core.storage.run_directory import RunDirectory

from support import (
    AXIS_ORDERS,
    SMALL_SETTINGS,
    create_image,
    create_noise,
    load_voxel_array,
    permute_and_flip_axes,
    save_image,
    snapshot_directory,
)


@pytest.fixture(scope="module")
def reviewed_run(trained_run, tmp_path_factory):
    """Review clean phantoms, a phantom with one noisy slice, a scan without anatomy and a stripe pattern."""
    directory = tmp_path_factory.mktemp("review")
    for seed in (0, 1, 2, 3):
        write_phantom(seed, directory / "data", directory / "data" if seed < 2 else None)
    voxels, _, grid = create_phantom(7)
    voxels[3] += np.random.default_rng(0).normal(0, 350, voxels[3].shape).astype(np.int16)
    save_image(
        permute_and_flip_axes(grid.create_image(voxels.clip(0, 1000)), (0, 1, 2), (False, False, True)),
        directory / "data" / "noisy.nrrd",
    )
    empty_voxels = np.zeros(grid.shape, np.int16)
    empty_voxels[:, :2] = 1000
    save_image(grid.create_image(empty_voxels), directory / "data" / "empty.nrrd")
    stripe_voxels = np.indices(grid.shape)[2] // 8 % 2 * 600 + create_noise(1, grid.shape) // 5
    save_image(grid.create_image(stripe_voxels.astype(np.int16)), directory / "data" / "stripes.nrrd")
    initial_snapshot = snapshot_directory(directory / "data")
    result = api.train(
        directory / "data",
        out=directory / "run",
        steps=60,
        settings=SMALL_SETTINGS | {"learning_rate": 0.003},
        start_from=trained_run.model,
    )
    queue = api.review(directory / "run", device="cpu")
    assert snapshot_directory(directory / "data") == initial_snapshot
    return directory, result, queue


def test_review_ranks_outliers_first_and_locates_corrupted_slice(reviewed_run):
    _, _, queue = reviewed_run
    entries = {entry.name: entry for entry in queue.entries}
    assert set(list(entries)[:2]) == {"empty", "stripes"}
    assert list(entries)[2] == "noisy"
    assert (
        min(entries[name].expected_error for name in ("empty", "stripes")) >= 0.5 > entries["phantom02"].expected_error
    )
    assert entries["empty"].note
    assert not entries["phantom02"].note
    noisy_entry = entries["noisy"]
    # Slice index 3 of 10 has number 7 in a file with reversed slice order.
    assert noisy_entry.slice_numbers.startswith("7,")
    assert load_voxel_array(queue.folder / noisy_entry.uncertainty_filename).sum(axis=(1, 2)).argmax() == 6


def test_draft_equals_segment_output_and_is_not_paired_as_label(reviewed_run, tmp_path):
    directory, result, queue = reviewed_run
    (prediction_path,) = api.segment(result.model, directory / "data" / "noisy.nrrd", out=tmp_path).values()
    assert np.array_equal(load_voxel_array(prediction_path), load_voxel_array(queue.folder / "noisy.seg.nrrd"))
    (tmp_path / "noisy.seg.nrrd").write_bytes((queue.folder / "noisy.seg.nrrd").read_bytes())
    prediction_path.unlink()
    assert not any(
        summary.case.label_path
        for summary in api.check(directory / "data", labels=tmp_path).cases
        if summary.case.name == "noisy"
    )


def test_review_command_prints_queue_and_preserves_edited_draft(reviewed_run, capsys):
    directory, _, queue = reviewed_run
    assert review.main([str(directory / "run")]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[1] for line in lines[1:6]] == [entry.name for entry in queue.entries]
    edited_draft = queue.folder / "phantom03.seg.nrrd"
    content = edited_draft.read_bytes() + b" "
    edited_draft.write_bytes(content)
    RunDirectory(directory / "run").queue_path.unlink()
    assert "phantom03 (2).seg.nrrd" in [entry.draft for entry in api.review(directory / "run").entries]
    assert edited_draft.read_bytes() == content


def test_suggest_command_excludes_labeled_and_held_out_patients(phantom_dataset, tmp_path, capsys):
    assert review.main([str(phantom_dataset)]) == 0
    assert {line.split()[1] for line in capsys.readouterr().out.splitlines()[1:-1]} == {"phantom02", "phantom03"}
    assert review.main([str(tmp_path)]) == 2


def test_scan_hash_and_affine_are_invariant_to_axis_order(tmp_path):
    image = create_image(create_noise(0))
    for number, (order, flips) in enumerate(AXIS_ORDERS):
        save_image(permute_and_flip_axes(image, order, flips), tmp_path / f"scan{number}.nrrd")
    save_image(create_image(create_noise(0), origin=(0, 1, 2)), tmp_path / "moved.nrrd")
    translated_summary, *reoriented_summaries = api.check(tmp_path).cases
    assert len({summary.scan_hash for summary in reoriented_summaries} - {translated_summary.scan_hash}) == 1
    assert translated_summary.scan_hash != reoriented_summaries[0].scan_hash
    for summary in reoriented_summaries:
        scan = read_scan(summary.case.image_path)
        orientation = Orientation.from_grid(scan.grid)
        index = image.TransformPhysicalPointToIndex((orientation.compute_affine(scan.grid) @ (1, 2, 3, 1)).tolist())
        assert image[index] == orientation.apply(scan.voxels)[1, 2, 3]
