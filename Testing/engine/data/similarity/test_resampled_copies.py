"""A resampled copy of a scan is detected, and scans that share only a body or a noise pattern are not copies."""

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

from dcclnet_core import api
from dcclnet_core.data import duplicate_detection
from dcclnet_core.data.checks.dataset_checks import check_dataset
from dcclnet_core.data.checks.lineage import create_lineage
from dcclnet_core.data.discovery.loader import load_dataset
from dcclnet_core.data.synthetic import create_phantom
from dcclnet_core.workflows.cross_validate import split_fold_cases

from support import create_image, get_finding_codes, permute_and_flip_axes, save_dataset, save_image


def resample_image(image, factors, interpolator=sitk.sitkLinear):
    size = np.rint(np.divide(image.GetSize(), factors)).astype(int).tolist()
    spacing = np.multiply(image.GetSpacing(), factors).tolist()
    geometry = image.GetOrigin(), spacing, image.GetDirection()
    return sitk.Resample(image, size, sitk.Transform(), interpolator, *geometry, 0, sitk.sitkFloat32)


def resize_image(image, **options):
    """Resize the voxel array without adjusting the spacing in the header."""
    return create_image(ndimage.zoom(sitk.GetArrayFromImage(image), (1, 0.7, 1.4), order=1, mode="nearest", **options))


TRANSFORMS = {
    "1 mm": lambda image: resample_image(image, np.reciprocal(image.GetSpacing())),
    "halved": lambda image: resample_image(image, (2, 2, 1), sitk.sitkNearestNeighbor),
    "B-spline": lambda image: resample_image(image, (0.7, 0.7, 1), sitk.sitkBSpline),
    "block means": lambda image: sitk.BinShrink(image, (2, 2, 1)),
    "resized by corners": resize_image,
    "resized by faces": lambda image: resize_image(image, grid_mode=True),
    "inverted": lambda image: 2000 - image,
    "reoriented and inverted": lambda image: (
        permute_and_flip_axes(resample_image(image, (1.3, 1.3, 1)), (2, 0, 1), (True, False, True)) * -0.5
    ),
}


def create_scan(seed):
    return create_image(create_phantom(seed)[0])


def create_shared_body_phantom(index, noise_seed, length=48, noise_level=20):
    """All phantoms have the same bounding box and body. `index` determines the lesion's position."""
    z, y, x = np.meshgrid(*(np.linspace(-1, 1, count) for count in (8, length, length)), indexing="ij")
    body = np.where(x**2 + y**2 < 0.8, 300 + 40 * np.sin(5 * x) * np.cos(4 * y), 0)
    lesion = (x + 0.4 - 0.25 * index) ** 2 + y**2 + z**2 / 8 < 0.05
    voxels = body + np.where(lesion, 100, 0) + np.random.default_rng(noise_seed).normal(100, noise_level, x.shape)
    return create_image(voxels.astype(np.float32), spacing=(48 / length, 48 / length, 3.0))


def write_dataset(directory, **cases):
    """Each keyword is a case's name, and its value is the image and the role."""
    entries = []
    for name, (image, role) in cases.items():
        voxels = np.zeros(image.GetSize()[::-1], np.uint8)
        voxels[:, 2:6, 3:9] = 1
        label = sitk.GetImageFromArray(voxels)
        label.CopyInformation(image)
        image_path = save_image(image, directory / f"{name}.nrrd")
        label_path = save_image(label, directory / f"{name}_gt.nrrd")
        entries.append({"image": image_path, "label": label_path, "role": role})
    return save_dataset(directory / "dataset.yaml", entries)


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_resampled_copy_in_test_set_is_an_error(tmp_path, transform):
    scan = create_scan(0)
    path = write_dataset(
        tmp_path, a=(scan, "labelled"), b=(transform(create_scan(1)), "test"), c=(transform(scan), "test")
    )
    (finding,) = api.check(path).errors
    assert (finding.code, finding.case, finding.other_cases) == ("overlapping-scans", "c", ("a",))


def test_fold_excludes_resampled_copy_of_held_out_scan(tmp_path):
    scan = create_scan(0)
    copy = TRANSFORMS["1 mm"](scan)
    path = write_dataset(tmp_path, a=(scan, "labelled"), b=(create_scan(1), "labelled"), c=(copy, "unlabelled"))
    cases = api.check(path).cases
    training, _ = split_fold_cases(cases, duplicate_detection.find_copy_groups(cases)[0], ["a"])
    assert [case.name for case in training] == ["b"]


@pytest.mark.parametrize("noise_level", [0, 0.5, 20])
def test_phantoms_with_shared_body_on_different_grids_are_not_copies(tmp_path, monkeypatch, noise_level):
    read_sources = []
    read_scan_source = duplicate_detection.read_scan_source

    def record_read(source):
        read_sources.append(source)
        return read_scan_source(source)

    monkeypatch.setattr(duplicate_detection, "read_scan_source", record_read)
    cases = {
        f"case{index}": (create_shared_body_phantom(index % 4, index, length, noise_level), "labelled")
        for index, length in enumerate([25, 49, 97, *range(40, 49)])
    }
    assert "overlapping-scans" not in get_finding_codes(api.check(write_dataset(tmp_path, **cases)), "warning")
    assert len(read_sources) <= 4 * len(cases)


def test_phantoms_with_shared_noise_give_warning_and_keep_roles(tmp_path):
    roles = ["labelled", "labelled", "validation", "test"]
    cases = {f"case{index}": (create_shared_body_phantom(index, 0), role) for index, role in enumerate(roles)}
    path = write_dataset(tmp_path, **cases)
    first_round = create_lineage("first", api.check(path).cases, (), None)
    report = check_dataset(load_dataset(path), previous_rounds=[first_round], parent=first_round)
    assert report.can_train
    assert "shared-noise" in get_finding_codes(report, "warning")
    assert [summary.case.role for summary in report.cases] == roles
    assert [case.name for case in load_dataset(tmp_path).cases if case.role != "ignored"] == ["case0", "case1"]


@pytest.mark.parametrize(
    "transform",
    [
        lambda voxels: voxels.clip(150, 420),
        lambda voxels: np.sqrt(voxels.clip(0)),
        lambda voxels: voxels * np.linspace(0.8, 1.2, 48),
        lambda voxels: np.where(np.indices(voxels.shape)[2] % 24 == 0, 0, voxels),
    ],
    ids=["clipped", "gamma", "bias field", "masked"],
)
def test_intensity_transformed_copy_is_not_classified_as_shared_noise(tmp_path, transform):
    scan = create_shared_body_phantom(0, 0)
    copy = create_image(transform(sitk.GetArrayFromImage(scan)), scan.GetSpacing())
    path = write_dataset(tmp_path, a=(scan, "labelled"), b=(create_shared_body_phantom(3, 1), "test"), c=(copy, "test"))
    (finding,) = api.check(path).errors
    assert (finding.code, finding.case, finding.other_cases) == ("overlapping-scans", "c", ("a",))


def test_rescaled_copy_among_shared_noise_phantoms_is_an_error(tmp_path):
    first, second = (create_shared_body_phantom(index, 0) for index in (0, 3))
    path = write_dataset(tmp_path, a=(first, "labelled"), b=(second, "test"), c=(first * 0.5, "test"))
    (finding,) = api.check(path).errors
    assert (finding.code, finding.case, finding.other_cases) == ("overlapping-scans", "c", ("a",))
