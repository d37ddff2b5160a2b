"""The default recipe derives safe settings for data unlike the datasets that it was designed on."""

from types import SimpleNamespace

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from dcclnet_core import api
from dcclnet_core.config.loader import load_recipe
from dcclnet_core.data.synthetic import write_phantom
from dcclnet_core.geometry.grid import Grid
from dcclnet_core.inference.model_file import load_model
from dcclnet_core.inference.postprocessing import PostprocessingConfig
from dcclnet_core.io.image_reader import Volume
from dcclnet_core.planning.plan import Plan
from dcclnet_core.planning.planner import derive_settings
from dcclnet_core.planning.training_setup import resolve_training_setup
from dcclnet_core.preprocessing.normalization import create_normalizer
from dcclnet_core.preprocessing.pipeline import PreprocessedScan, PreprocessingConfig
from dcclnet_core.runtime.device import Runtime
from dcclnet_core.runtime.timer import PausableTimer
from dcclnet_core.storage.run_directory import RunDirectory
from dcclnet_core.training.callbacks.budget import Budget
from dcclnet_core.training.callbacks.checkpoint import load_checkpoint
from dcclnet_core.training.teacher.pseudo_labeler import PseudoLabeler

from support import (
    AXIS_ORDERS,
    create_image,
    load_voxel_array,
    permute_and_flip_axes,
    resample_to_reference,
    run_python,
    save_image,
)

IDENTITY_DIRECTION = (1, 0, 0, 0, 1, 0, 0, 0, 1)
OFFLINE_SETTINGS = {"encoder_weights": "random"}


def create_ellipsoid(shape, center, radii):
    return (
        sum(
            ((axis - axis_center) / radius) ** 2
            for axis, axis_center, radius in zip(np.indices(shape), center, radii, strict=True)
        )
        < 1
    )


def write_case(directory, name, scan, label=None, spacing=(2, 2, 6)):
    save_image(create_image(scan.astype(np.float32), spacing, direction=IDENTITY_DIRECTION), directory / f"{name}.nrrd")
    if label is not None:
        save_image(
            create_image(label.astype(np.uint8), spacing, direction=IDENTITY_DIRECTION), directory / f"{name}_gt.nrrd"
        )


def create_torso(seed, organs):
    """Return a scan with a spine and identical organs at the columns `organs`, and the mask of each organ."""
    rng, shape = np.random.default_rng(seed), (4, 64, 80)
    masks = [create_ellipsoid(shape, (1.5, 28 + rng.uniform(-3, 3), x + rng.uniform(-2, 2)), (3, 9, 7)) for x in organs]
    scan = 200 * create_ellipsoid(shape, (1.5, 32, 39.5), (99, 28, 38)) + 500 * create_ellipsoid(
        shape, (1.5, 52, 39.5), (99, 3, 16)
    )
    return scan + 300 * sum(masks) + rng.normal(0, 20, shape), masks


def derive_auto_settings(directory, **settings):
    return derive_settings(load_recipe("auto", settings), api.check(directory), Runtime(torch.device("cpu")))


def train_model(directory, steps, **settings):
    return api.train(
        directory / "data", out=directory / "run", steps=steps, settings=OFFLINE_SETTINGS | settings, device="cpu"
    )


def test_unlabeled_symmetric_counterpart_is_not_segmented(tmp_path):
    for seed in range(5):
        scan, (right, _) = create_torso(seed, (20, 59))
        write_case(tmp_path / "data", f"case{seed}", scan, right)
    scan, (right, left) = create_torso(9, (20, 59))
    write_case(tmp_path, "new", scan)
    model = train_model(tmp_path, 120, clean_up=False).model
    (result,) = api.segment(model, tmp_path / "new.nrrd", out=tmp_path / "out").values()
    prediction = load_voxel_array(result) > 0
    assert not prediction[left].any() and prediction[right].mean() > 0.85


@pytest.mark.parametrize(
    ("organs", "rotated_count", "expected"),
    [
        pytest.param((39.5,), 0, (True, False), id="midline"),
        pytest.param((39.5,), 8, (True, True), id="midline-in-rotated-scans"),
        pytest.param((39.5,), 4, (True, False), id="rotated-outliers"),
        pytest.param((39.5, 64), 0, (False, False), id="pair-in-an-off-center-scan"),
        pytest.param((20, 59), 0, (False, False), id="pair"),
        pytest.param((20, 59), 8, (False, False), id="pair-in-rotated-scans"),
    ],
)
def test_flips_and_rotations_are_enabled_only_without_symmetric_counterparts(tmp_path, organs, rotated_count, expected):
    for seed in range(12):
        scan, masks = create_torso(seed, organs)
        is_labeled = seed < 3
        write_case(
            tmp_path,
            f"case{seed}",
            np.rot90(scan, axes=(1, 2)) if seed >= 12 - rotated_count else scan,
            masks[0] if is_labeled else None,
        )
    inference_config = derive_auto_settings(tmp_path).inference_config
    assert (inference_config.use_flips, inference_config.use_rotations) == expected


def test_small_lesion_in_a_large_ct_is_learned(tmp_path):
    shape, lesions = (3, 512, 512), []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        lesions.append(create_ellipsoid(shape, (1, *rng.integers(150, 360, 2)), (0.9, 2.5, 2.5)))
        scan = np.where(
            create_ellipsoid(shape, (1, 256, 256), (99, 190, 220)), 40 + 110 * lesions[-1], -1000
        ) + rng.normal(0, 12, shape)
        scan[~create_ellipsoid(shape, (1, 256, 256), (99, 256, 256))] = -3024
        write_case(
            tmp_path / ("data" if seed else "new"),
            "case" + str(seed),
            scan,
            lesions[-1] if seed else None,
            (0.7, 0.7, 5),
        )
    model = train_model(tmp_path, 120).model
    assert (
        load_model(model).preprocessing.target_spacing_mm == pytest.approx(0.7)
        and load_model(model).preprocessing.ct_window
    )
    (result,) = api.segment(model, tmp_path / "new", out=tmp_path / "out").values()
    prediction = load_voxel_array(result) > 0
    assert 2 * (prediction & lesions[0]).sum() / (prediction.sum() + lesions[0].sum()) > 0.7

    events = []
    write_case(tmp_path / "offset", "case", scan.clip(-1024) + 1024, None, (0.7, 0.7, 5))
    api.segment(model, tmp_path / "offset", out=tmp_path / "out", on_event=events.append)
    assert any("Hounsfield" in event.message for event in events)


def test_neighbor_slices_give_the_same_result_for_every_axis_order(tmp_path):
    shape = (36, 40, 44)
    for seed in range(3):
        mask = create_ellipsoid(shape, (16 + seed, 18, 14), (10, 9, 7))
        write_case(
            tmp_path / "data",
            f"case{seed}",
            100 * mask + np.random.default_rng(seed).normal(0, 20, shape),
            mask,
            (1, 1, 1),
        )
    model = train_model(tmp_path, 60).model
    assert load_model(model).architecture.channel_count == 5
    scan = create_image(load_voxel_array(tmp_path / "data" / "case2.nrrd"), (1, 1, 1), direction=IDENTITY_DIRECTION)
    for index, axis_order in enumerate(AXIS_ORDERS[::5]):
        save_image(permute_and_flip_axes(scan, *axis_order), tmp_path / "scans" / f"{index}.nrrd")
    results = api.segment(model, tmp_path / "scans", out=tmp_path / "out").values()
    first, *other_results = (resample_to_reference(sitk.ReadImage(str(result)), scan) for result in results)
    assert all(np.array_equal(other, first) for other in other_results)
    assert ndimage.center_of_mass(first) == pytest.approx(ndimage.center_of_mass(mask), abs=0.3)


@given(st.floats(0.4, 3), st.floats(0.4, 3), st.integers(20, 61), st.integers(20, 61))
def test_resampling_preserves_the_center_of_mass(spacing_factor, spacing, rows, columns):
    mask = create_ellipsoid((1, rows, columns), (0, 0.4 * rows, 0.55 * columns), (1, 0.3 * rows, 0.35 * columns))
    grid = Grid((columns, rows, 1), (spacing, spacing, 5))
    preprocessed_scan = PreprocessedScan(
        Volume(mask.astype(np.float32), grid), PreprocessingConfig(None, "minmax", 0.5 * spacing_factor * spacing)
    )

    def compute_center(plane):
        return (np.array(ndimage.center_of_mass(plane)) + 0.5) / plane.shape * (rows, columns)

    assert compute_center(preprocessed_scan.get_slices([0])[0, 0]) == pytest.approx(compute_center(mask[0]), abs=0.1)
    assert compute_center(preprocessed_scan.resample_labels(mask.astype(np.uint8))[0]) == pytest.approx(
        compute_center(mask[0]), abs=0.4
    )


def test_robust_normalization_ignores_outliers_and_preserves_bright_lesions():
    scan = np.random.default_rng(0).gamma(2, 1, (8, 100, 100)).astype(np.float32)
    scan[4, 50:53, 50:53], scan[4, 51, 51] = 40, 80
    scan_with_outlier = scan.copy()
    scan_with_outlier[0, 0, 0] = 1e9
    normalized, normalized_with_outlier = (
        create_normalizer(voxels, "robust", None)(voxels) for voxels in (scan, scan_with_outlier)
    )
    assert np.abs(normalized - normalized_with_outlier)[1:].max() < 0.01 and np.abs(normalized_with_outlier).max() < 20
    assert normalized[4, 51, 51] - 0.5 > normalized[4, 50, 50] > normalized[:4].max() + 0.5


def test_postprocessing_applies_only_to_single_component_classes(tmp_path):
    for seed in range(2):
        scan, (first, second, third) = create_torso(seed, (14, 39, 64))
        write_case(tmp_path, f"case{seed}", scan, first + 2 * (second | third))
    union_volume, single_volume, paired_volume = derive_auto_settings(tmp_path).inference_config.min_component_volumes
    assert union_volume is None and paired_volume is None

    labels = (first + third).astype(np.uint8)
    labels[0, 60, 2], labels[0, 2, 2] = 1, 2
    expected = labels.copy()
    expected[0, 60, 2] = 0
    PostprocessingConfig((union_volume, single_volume, paired_volume)).apply(
        labels, 200 * (first | third).astype(np.uint8), 2 * 2 * 6
    )
    assert np.array_equal(labels, expected)


def test_detached_small_class_or_satellite_is_retained(tmp_path):
    scan, (organ,) = create_torso(0, (30,))
    satellite = create_ellipsoid(organ.shape, (1.5, 20, 60), (1, 2.5, 2.5))
    for name, value in (("class", 2), ("satellite", 1)):
        labels = (organ + value * satellite).astype(np.uint8)
        write_case(tmp_path / name, "case", scan, labels)
        derive_auto_settings(tmp_path / name).inference_config.postprocessing.apply(
            labels, 200 * organ.astype(np.uint8), 2 * 2 * 6
        )
        assert labels[satellite].all()


def test_pseudo_labeler_rejects_scans_without_the_structure(tmp_path):
    for seed in range(6):
        scan, (organ,) = create_torso(seed, (30,))
        write_case(tmp_path / "data", f"case{seed}", scan, organ if seed < 2 else None)
    write_case(tmp_path / "data", "other", create_torso(7, ())[0])
    train_model(tmp_path, 100)
    run = RunDirectory(tmp_path / "run")
    state = load_checkpoint(run, print)["teaching"]
    assert "EMA teacher" in str(Plan.load(run)) and state["visits"] >= 5
    assert sorted(index for index, *_ in state["taught"]) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("agreements", "batch_fraction"), [((0.9, 0.9, 0.0, None, 0.85), 3 / 16), ((0.9, 0.6, 0.0, 0.7), 0)]
)
def test_unreliable_teacher_contributes_no_patches(monkeypatch, agreements, batch_fraction):
    recipe = load_recipe("auto", {"teacher": True, "window": 64, "steps": 100})
    setup = resolve_training_setup(recipe, 1, 2)
    plan = SimpleNamespace(setup=setup, seed=0, architecture=setup.architecture)
    cases = [SimpleNamespace(pixel_count=1, slice_count=1)] * len(agreements)
    pseudo_labeler = PseudoLabeler(plan, None, cases, None)

    def create_pseudo_label(inferer, case_index):
        return SimpleNamespace(case_index=case_index, class_indices=[1]), agreements[case_index]

    monkeypatch.setattr(pseudo_labeler, "_create_pseudo_label", create_pseudo_label)
    budget = Budget(recipe, PausableTimer(), progress=0.5)
    for _ in cases:
        assert pseudo_labeler.batch_fraction == 0
        pseudo_labeler.before_step(budget, None)
    assert pseudo_labeler.batch_fraction == batch_fraction


def test_teacher_allows_empty_scans_and_is_disabled_on_a_short_budget(tmp_path):
    for seed in range(3):
        scan, (organ,) = create_torso(seed, (30,))
        write_case(tmp_path, f"case{seed}", scan, (organ, 0 * organ, None)[seed])
    long_run, short_run = derive_auto_settings(tmp_path, steps=100), derive_auto_settings(tmp_path, steps=2)
    assert long_run.recipe.teacher and not short_run.recipe.teacher
    assert long_run.volume_ranges[1][0] == 0 < long_run.volume_ranges[1][1]


def test_scans_without_headers_do_not_affect_median_spacing(tmp_path):
    for seed in range(3):
        scan, (organ,) = create_torso(seed, (30,))
        for name, voxels in ((f"{seed}.nrrd", scan), (f"{seed}_gt.nrrd", organ.astype(np.uint8))):
            save_image(
                sitk.GetImageFromArray(voxels)
                if seed
                else create_image(voxels, (2, 2, 6), direction=IDENTITY_DIRECTION),
                tmp_path / name,
            )
    report = api.check(tmp_path, scan_header="labelled")
    assert derive_settings(
        load_recipe("auto"), report, Runtime(torch.device("cpu"))
    ).preprocessing.median_spacing_mm == (6, 2, 2)


def test_run_with_pseudo_labels_resumes_to_the_same_model(tmp_path):
    for seed in range(5):
        write_phantom(seed, tmp_path / "data" / "scans", tmp_path / "data" / "labels" if seed < 2 else None)
    settings = OFFLINE_SETTINGS | {"labeled_batch": 4}
    stop_file = tmp_path / "stopped" / "stop"
    uninterrupted = api.train(tmp_path / "data", out=tmp_path / "whole", steps=70, settings=settings, device="cpu")
    with pytest.MonkeyPatch.context() as patch:
        original_before_step = PseudoLabeler.before_step

        def stop_after_two_pseudo_labels(pseudo_labeler, *arguments):
            original_before_step(pseudo_labeler, *arguments)
            if len(pseudo_labeler.pseudo_labels) > 1:
                stop_file.touch()

        patch.setattr(PseudoLabeler, "before_step", stop_after_two_pseudo_labels)
        assert not api.train(
            tmp_path / "data", out=stop_file.parent, steps=70, settings=settings, device="cpu"
        ).finished
    assert api.resume(stop_file.parent).model.read_bytes() == uninterrupted.model.read_bytes()


def test_paper_components_train_with_the_mobilenet_unet(phantom_dataset, tmp_path):
    settings = {"aux_decoders": True, "teacher": True, "teacher_labels": False, "vit": True, "vit_weights": "random"}
    events = []
    settings |= OFFLINE_SETTINGS | {"labeled_batch": 1, "unlabeled_batch": 1}
    api.train(phantom_dataset, out=tmp_path / "run", steps=1, settings=settings, device="cpu", on_event=events.append)
    losses = next(event.details["losses"] for event in events if event.kind == "progress")
    assert losses.keys() == {"total", "unet", "aux", "teacher", "vit", "cross"}


def test_offline_training_uses_random_weights_with_a_warning(phantom_dataset, tmp_path):
    command = ["-m", "dcclnet_core.train", phantom_dataset, "--out", tmp_path / "run", "--steps", 1]
    status, output = run_python(*command, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path / "empty"))
    assert status == 0 and "encoder_weights=FILE" in output and "from random weights" in output
    assert load_model(tmp_path / "run").training_metadata["recipe"]["encoder_weights"] == "random"
