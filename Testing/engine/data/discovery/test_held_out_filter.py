"""A dataset YAML near the input directories excludes its test and validation patients from training."""

import shutil

import pytest
import SimpleITK as sitk

from dcclnet_core import api
from dcclnet_core.data.discovery.loader import load_dataset
from dcclnet_core.data.export import export_dataset
from dcclnet_core.service.data_jobs import discover_cases

from support import (
    AXIS_ORDERS,
    create_box_labels,
    create_image,
    create_noise,
    get_finding_codes,
    permute_and_flip_axes,
    save_dataset,
    save_dicom,
    save_image,
)


def write_cases(directory, names, first_seed=0):
    for seed, name in enumerate(names, first_seed):
        save_image(create_noise(seed), directory / "scans" / f"{name}.nrrd")
        save_image(create_box_labels(), directory / "labels" / f"{name}.nrrd")


def list_active_case_names(*directories):
    return [case.name for case in load_dataset(*directories).cases if case.role != "ignored"]


@pytest.fixture
def data_directory(tmp_path):
    """Scans a, b and c, with a dataset YAML that makes c a test case."""
    directory = tmp_path / "data"
    write_cases(directory, "abc")
    save_dataset(directory / "dataset.yaml", [{"image": "scans/a.nrrd"}, {"image": "scans/c.nrrd", "role": "test"}])
    return directory


@pytest.mark.parametrize(
    "directory_names", [(".",), ("export",), ("export/scans", "export/labels"), ("empty", None, "export/scans")]
)
def test_nearby_dataset_file_excludes_test_cases_from_training(tmp_path, directory_names):
    directory = tmp_path / "export"
    directories = [tmp_path / name if name else None for name in directory_names]
    (tmp_path / "empty").mkdir()
    write_cases(directory, "abc")
    save_image(create_noise(9), directory / "scans" / "b_adc.nrrd")
    yaml_text = "cases:\n- {image: scans/a.nrrd}\n- {image: [scans/b.nrrd, scans/b_adc.nrrd], role: Test}\n"
    (directory / "dataset.yaml").write_text(yaml_text, encoding="utf-16")
    (directory / "scans" / "dataset.yaml").write_text("train: images/train")  # belongs to another program
    dataset = load_dataset(*directories)
    assert [case.image_path.stem for case in dataset.cases if case.role.is_training] == ["a", "c"]
    assert "held-out-nearby" in get_finding_codes(dataset, "warning")
    (directory / "dataset.yaml").write_text(yaml_text + "- {imgae: scans/c.nrrd}")
    assert "unreadable-splits" in get_finding_codes(load_dataset(*directories))


def test_any_dicom_file_holds_out_its_series(tmp_path):
    files = save_dicom(create_image(create_noise(0)), tmp_path / "series")
    save_dataset(tmp_path / "dataset.yaml", [{"image": files[3], "role": "test"}])
    assert [case.role for case in load_dataset(tmp_path).cases] == ["ignored"]
    for file in files:
        file.rename(file.with_suffix(".dcm"))
    assert [case.role for case in load_dataset(tmp_path).cases] == ["ignored"]


def test_all_scans_of_held_out_patient_are_excluded(tmp_path):
    write_cases(tmp_path, ["patient1_ed", "patient2_ed", "patient2_es", "x", "y"])
    entries = [
        {"image": "scans/patient2_ed.nrrd", "role": "test"},
        {"image": "scans/x.nrrd", "role": "val", "patient": "anna"},
        {"image": "scans/y.nrrd", "role": "ignored", "patient": "Anna"},
    ]
    save_dataset(tmp_path / "dataset.yaml", entries)
    assert list_active_case_names(tmp_path) == ["patient1_ed"]


def test_copy_is_excluded_regardless_of_name_format_orientation_or_frame(data_directory):
    save_image(
        permute_and_flip_axes(create_image(create_noise(2)), *AXIS_ORDERS[11]),
        data_directory / "scans" / "reoriented.nii.gz",
    )
    save_image(
        sitk.JoinSeries([create_image(create_noise(7)), create_image(create_noise(2))]),
        data_directory / "scans" / "cine.nii.gz",
    )
    save_dicom(create_image(create_noise(2)), data_directory / "scans" / "series")
    assert list_active_case_names(data_directory) == ["a", "b"]


def test_originals_of_exported_test_cases_are_excluded(data_directory):
    export_dataset(load_dataset(data_directory / "dataset.yaml"), data_directory / "export", lambda event: None)
    (data_directory / "dataset.yaml").unlink()
    assert sorted(list_active_case_names(data_directory)) == ["a", "b", "export/case001"]


@pytest.mark.parametrize(
    "change", ["directory renamed", "converted", "copied with absolute paths", "moved with absolute paths"]
)
def test_held_out_scan_is_matched_after_path_change(data_directory, change):
    if change == "directory renamed":
        (data_directory / "scans").rename(data_directory / "images")
    elif change == "converted":
        save_image(create_noise(2), data_directory / "scans" / "c.nii.gz")
        (data_directory / "scans" / "c.nrrd").unlink()
    else:
        save_dataset(data_directory / "dataset.yaml", [{"image": data_directory / "scans" / "c.nrrd", "role": "test"}])
        relocate = shutil.move if change == "moved with absolute paths" else shutil.copytree
        data_directory = relocate(data_directory, data_directory.with_name("relocated"))
    assert list_active_case_names(data_directory) == ["a", "b"]


def test_missing_held_out_scan_is_reported(data_directory):
    for subdirectory in ("scans", "labels"):
        (data_directory / subdirectory / "c.nrrd").unlink()
    report = api.check(data_directory)
    assert report.can_train
    assert len(report.cases) == 2
    assert "held-out-lost" in get_finding_codes(report, "warning")


def test_dataset_file_is_found_through_symlinked_directories(data_directory, tmp_path):
    for subdirectory in ("scans", "labels"):
        (tmp_path / subdirectory).symlink_to(data_directory / subdirectory)
    assert list_active_case_names(tmp_path / "scans", tmp_path / "labels") == ["a", "b"]


@pytest.mark.parametrize(("role", "expected"), [("test", ["a"]), ("val", ["a", "val/z"])])
def test_held_out_test_scan_in_validation_directory_is_excluded(tmp_path, role, expected):
    write_cases(tmp_path, "a")
    write_cases(tmp_path / "val", "z", 1)
    (tmp_path / "dataset.yaml").write_text(f"- image: val/scans/z.nrrd\n  role:  # decided in May\n    {role}\n")
    assert sorted(list_active_case_names(tmp_path)) == expected


def test_distinct_scans_with_same_names_are_not_excluded(tmp_path):
    write_cases(tmp_path / "north", "ab")
    write_cases(tmp_path / "south", "ab", 2)
    save_dataset(tmp_path / "dataset.yaml", [{"image": "north/scans/b.nrrd", "role": "test"}])
    assert list_active_case_names(tmp_path / "south") == ["a", "b"]


@pytest.mark.parametrize("yaml_text", ["train: images/train", "contributors:\n- {name: A, role: Validation}"])
def test_dataset_file_of_another_program_is_skipped(data_directory, yaml_text):
    (data_directory / "dataset.yaml").write_text(yaml_text)
    assert api.check(data_directory).can_train
    assert list_active_case_names(data_directory) == ["a", "b", "c"]
    assert len(discover_cases(None, data_directory=str(data_directory), labels_path=None)["cases"]) == 3
