"""A cropped, trimmed or rescaled copy of a scan is detected wherever an exact copy is."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

from dcclnet_core import api
from dcclnet_core.data.checks.dataset_checks import check_dataset
from dcclnet_core.data.checks.lineage import create_lineage
from dcclnet_core.data.discovery.loader import load_dataset
from dcclnet_core.data.duplicate_detection import find_copy_groups
from dcclnet_core.data.similarity import overlaps
from dcclnet_core.data.similarity.overlaps import find_overlap_groups
from dcclnet_core.data.similarity.signatures import compute_keypoint_signature, encode_signature
from dcclnet_core.data.synthetic import create_phantom
from dcclnet_core.io.image_reader import Volume, read_scan
from dcclnet_core.storage.project import Project
from dcclnet_core.workflows.cross_validate import split_fold_cases

from support import (
    AXIS_ORDERS,
    REAL_DATA_DIRECTORY,
    create_image,
    create_noise,
    get_finding_codes,
    permute_and_flip_axes,
    requires_real_data,
    save_dataset,
    save_image,
)

TRANSFORMS = {
    "slice trimmed": lambda voxels: voxels[1:],
    "cropped on every axis": lambda voxels: voxels[2:-1, 9:-5, 3:-12],
    "padded": lambda voxels: np.pad(voxels, ((1, 2), (7, 0), (3, 4)), constant_values=-3024),
    "every other slice": lambda voxels: voxels[1::2],
    "slices repeated": lambda voxels: voxels.repeat(2, axis=0),
    "standardized": lambda voxels: ((voxels - voxels.mean()) / voxels.std()).astype(np.float32),
    "clipped": lambda voxels: voxels.clip(100, 500),
    "8-bit": lambda voxels: (voxels / voxels.max() * 255).astype(np.uint8),
    "cropped, transposed and rescaled": lambda voxels: voxels[3:, 5:, :-7].transpose(2, 0, 1)[::-1] * 0.5 - 7,
}


def create_scan(seed):
    return create_phantom(seed)[0]


def group_arrays(*arrays):
    return find_overlap_groups([compute_keypoint_signature(Volume(voxels, None)) for voxels in arrays])


def write_dataset(directory, **cases):
    """Each keyword is a case's name, and its value is the voxels and the role."""
    entries = []
    for name, (voxels, role) in cases.items():
        label = np.zeros(voxels.shape, np.uint8)
        label[:, 2:6, 3:9] = 1
        image_path = save_image(voxels, directory / f"{name}.nrrd")
        label_path = save_image(label, directory / f"{name}_gt.nrrd")
        entries.append({"image": image_path, "label": label_path, "role": role})
    return save_dataset(directory / "dataset.yaml", entries)


def record_round(directory, **cases):
    return create_lineage("first", api.check(write_dataset(directory, **cases)).cases, (), None)


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transformed_copy_in_test_set_is_an_error(tmp_path, transform):
    scan = create_scan(0)
    path = write_dataset(tmp_path, a=(scan, "labelled"), b=(create_scan(1), "test"), c=(transform(scan), "test"))
    (finding,) = api.check(path).errors
    assert (finding.code, finding.case, finding.other_cases) == ("overlapping-scans", "c", ("a",))
    assert "a.nrrd (labelled)" in finding.message
    assert "c.nrrd (test)" in finding.message


@pytest.mark.parametrize(
    ("first_role", "second_role", "severity"),
    [("unlabelled", "validation", "error"), ("validation", "test", "error"), ("labelled", "unlabelled", "warning")],
)
def test_overlap_is_an_error_only_across_splits(tmp_path, first_role, second_role, severity):
    scan = create_scan(0)
    cases = {"a": (create_scan(1), "labelled"), "b": (scan[:, :40], first_role), "c": (scan[2:, 15:], second_role)}
    assert get_finding_codes(api.check(write_dataset(tmp_path, **cases)), severity) == ["overlapping-scans"]


def test_overlap_within_one_patient_is_not_reported(tmp_path):
    scan = create_scan(0)
    report = api.check(write_dataset(tmp_path, patient1_a=(scan, "labelled"), patient1_b=(scan[1:], "labelled")))
    assert report.can_train
    assert "overlapping-scans" not in get_finding_codes(report, "warning")


def test_crop_is_detected_in_all_48_orientations():
    scan = create_scan(0)
    for order, flips in AXIS_ORDERS:
        crop = sitk.GetArrayFromImage(permute_and_flip_axes(create_image(scan[2:7, 10:45, 5:50]), order, flips))
        assert group_arrays(scan, crop) == [[0, 1]]


def test_disjoint_crops_are_grouped_through_their_source():
    scan = create_noise(0, (60, 256, 256))
    first, second = scan[5:17, 30:70, 200:240], scan[40:52, 100:140, 9:49]
    assert group_arrays(first, second) == [[0], [1]]
    assert group_arrays(first, create_noise(1, first.shape), second, scan) == [[0, 2, 3], [1]]


def test_crop_of_smooth_scan_is_detected():
    first, second = (
        ndimage.gaussian_filter(create_noise(seed, (10, 96, 96)).astype(np.float32), 2.5) for seed in (0, 1)
    )
    assert group_arrays(first, second, 2 * first[1:, 9:, :-14]) == [[0, 2], [1]]


def test_copy_of_secondary_modality_is_detected():
    first, second = create_noise(0, (6, 40, 40)), create_noise(1, (6, 40, 40))
    scans = [Volume(first, None, extra_modalities=(second,)), Volume(second[1:], None)]
    assert find_overlap_groups([compute_keypoint_signature(scan) for scan in scans]) == [[0, 1]]


def test_unaligned_shared_patches_are_not_an_overlap():
    signature = compute_keypoint_signature(Volume(create_scan(0), None))
    shuffled = signature.copy()
    shuffled["position"] = np.random.default_rng(0).integers(0, 512, shuffled["position"].shape)
    assert find_overlap_groups([signature[::2], signature[::3]]) == [[0, 1]]
    assert find_overlap_groups([signature[::2], shuffled[::3]]) == [[0], [1]]


@pytest.mark.parametrize("background", ["constant", "gradient", "sinusoid", "checkerboard", "smooth field"])
@pytest.mark.parametrize("noise_level", [0, 10])
def test_phantoms_with_shared_noise_free_background_do_not_overlap(background, noise_level):
    z, y, x = np.indices((12, 96, 96))
    background_voxels = {
        "constant": np.zeros_like(x),
        "gradient": 3 * x + 2 * y + z,
        "sinusoid": 100 * np.sin(x / 3) * np.cos(y / 5) + z,
        "checkerboard": 100 * ((x + y + z) % 2),
        "smooth field": 2000 * ndimage.gaussian_filter(np.random.default_rng(9).normal(size=x.shape), 3),
    }[background]
    phantoms = []
    for seed in range(4):
        lesion = (x - 20 - 5 * seed) ** 2 + (y - 30) ** 2 + 4 * (z - 6) ** 2 < 90 + 10 * seed
        phantoms.append(
            background_voxels + np.where(lesion, np.random.default_rng(seed).normal(300, noise_level, x.shape), 0)
        )
    assert group_arrays(*phantoms) == [[0], [1], [2], [3]]


def test_encoded_signature_format_is_stable():
    voxels = np.frombuffer(hashlib.shake_128(b"scan").digest(12 * 30 * 40), np.uint8).reshape(12, 30, 40)
    text = encode_signature(compute_keypoint_signature(Volume(voxels, None)))
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == "94fe1d039ddeefcb"


def test_confirmation_count_is_linear_in_scan_count(monkeypatch):
    confirmed_pairs = []
    confirm_overlap = overlaps._confirm_overlap

    def record_pair(*pair):
        confirmed_pairs.append(pair)
        return confirm_overlap(*pair)

    monkeypatch.setattr(overlaps, "_confirm_overlap", record_pair)
    scan = create_noise(0, (8, 90, 40))
    unrelated = [create_noise(seed, (4, 32, 32)) for seed in range(1, 51)]
    groups = group_arrays(*(scan[:, start:] for start in range(50)), *unrelated)
    assert groups == [list(range(50)), *([index] for index in range(50, 100))]
    assert len(confirmed_pairs) == 49


def test_fold_excludes_crop_of_held_out_scan(tmp_path):
    scan = create_scan(0)
    path = write_dataset(tmp_path, a=(scan, "labelled"), b=(create_scan(1), "labelled"), c=(scan[1:], "unlabelled"))
    cases = api.check(path).cases
    training, held_out = split_fold_cases(cases, find_copy_groups(cases)[0], ["a"])
    assert ([case.name for case in training], [case.name for case in held_out]) == (["b"], ["a"])


def test_crop_of_previous_test_scan_is_held_out_until_released(tmp_path):
    project = Project(tmp_path / "project")
    scan = create_scan(0)
    project.add_round(record_round(tmp_path / "first", a=(create_scan(1), "labelled"), b=(scan, "test")))
    dataset = load_dataset(write_dataset(tmp_path / "second", x=(create_scan(2), "labelled"), y=(scan[1:], "labelled")))
    report = check_dataset(dataset, previous_rounds=project.read_rounds())
    assert [summary.case.role for summary in report.cases] == ["labelled", "test"]
    (choice,) = next(finding.choices for finding in report.findings if finding.code == "set-aside")
    project.release_held_out_scans(choice.partition("=")[2].split(","))
    report = check_dataset(dataset, previous_rounds=project.read_rounds())
    assert [summary.case.role for summary in report.cases] == ["labelled", "labelled"]


def test_crop_of_ancestor_training_scan_is_rejected_as_test_case(tmp_path):
    scan = create_scan(0)
    grandparent = record_round(tmp_path / "first", a=(scan, "labelled"))
    cases = api.check(write_dataset(tmp_path / "second", b=(create_scan(1), "labelled"))).cases
    parent = create_lineage("second", cases, [grandparent], grandparent)
    path = write_dataset(tmp_path / "third", x=(create_scan(2), "labelled"), y=(scan[:, 8:-8], "test"))
    assert get_finding_codes(check_dataset(load_dataset(path), previous_rounds=[parent], parent=parent)) == [
        "seen-by-earlier-model"
    ]


def test_round_without_signatures_matches_exact_copies_and_their_crops(tmp_path):
    scan = create_scan(0)
    previous_round = replace(
        record_round(tmp_path / "first", a=(create_scan(1), "labelled"), b=(scan, "test")), signatures={}
    )
    cases = {"x": (create_scan(2), "labelled"), "y": (scan, "labelled"), "z": (scan[2:], "labelled")}
    report = check_dataset(load_dataset(write_dataset(tmp_path / "second", **cases)), previous_rounds=[previous_round])
    assert [summary.case.role for summary in report.cases] == ["labelled", "test", "test"]


def test_crop_of_test_scan_in_nearby_dataset_file_is_ignored(tmp_path):
    scan = create_scan(0)
    write_dataset(tmp_path, a=(create_scan(1), "labelled"), b=(scan, "test"))
    save_image(scan[1:, 4:, :-9], tmp_path / "c.nii.gz")
    assert [case.name for case in load_dataset(tmp_path).cases if case.role != "ignored"] == ["a"]


@requires_real_data
def test_real_scans_overlap_only_with_their_crops():
    scans = [read_scan(path).voxels for path in sorted((REAL_DATA_DIRECTORY / "sarcoma_ct" / "images").iterdir())[:6]]
    crops = [scan[2:-2:2, 20:-20, 10:-30].clip(-160, 240) for scan in scans]
    assert group_arrays(*scans, *crops) == [[index, index + 6] for index in range(6)]
