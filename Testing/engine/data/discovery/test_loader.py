"""Dataset discovery: label pairing, splits, patient inference and the dataset YAML."""

from pathlib import Path

import h5py
import pytest

from dcclnet_core import api
from dcclnet_core.data.discovery.loader import load_dataset
from dcclnet_core.schemas.cases import Case, Role, deduplicate_case_names, infer_patient_id
from dcclnet_core.schemas.error_hints import ErrorHint

from support import (
    REAL_DATA_DIRECTORY,
    create_box_labels,
    create_noise,
    get_finding_codes,
    requires_real_data,
    save_image,
)


def create_empty_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def get_path_pairs(dataset, directory):
    def format_relative_path(path):
        return path.relative_to(directory).as_posix() if path else None

    return {format_relative_path(case.image_path): format_relative_path(case.label_path) for case in dataset.cases}


@pytest.mark.parametrize(
    "expected",
    [
        {"case1.nii.gz": "case1_gt.nii.gz", "case10.nii.gz": "case10-label.nrrd", "case100.mha": None},
        {"Müller 1.2.NRRD": "müller 1.2.seg.nrrd", "肝臓.nii": "肝臓_Mask.nii"},
        {"imagesTr/a_0000.nii.gz": "labelsTr/a.nii.gz", "imagesTr/b_0000.nii.gz": None},
        {"p1/ct.nii": "p1/ct_seg.nii", "p2/ct.nii": "p2/ct_seg.nii", "p3/ct.nii": None},
        {"p1/imaging.nii": "p1/segmentation.nii", "p2/imaging.nii": None},
        {"p1/CTChest.nrrd": "p1/Segmentation.seg.nrrd", "p2/CTChest.nrrd": None},
        {"case_0000.nii": "case_0000_gt.nii", "case_0001.nii": None},
        {"images/p1/study/ct.nii": "labels/p1.nii", "images/p2/study/ct.nii": None},
        {"a_0000.nii": "a_gt.nii", "more_0001.nii": None, "more_0002.nii": None},
        {"images/site/a.nii": "labels/a.nii", "images/site/b.nii": None},
    ],
)
def test_load_dataset_pairs_labels_with_scans(tmp_path, expected):
    create_empty_files(
        tmp_path, *expected, *filter(None, expected.values()), "._case1.nii.gz", ".DS_Store", "notes.txt"
    )
    dataset = load_dataset(tmp_path)
    assert get_path_pairs(dataset, tmp_path) == expected
    assert [finding.code for finding in dataset.findings] == ["passed-over"]
    assert "notes.txt" in dataset.findings[0].message


def test_label_and_unlabeled_directories_may_be_inside_data_directory(tmp_path):
    create_empty_files(tmp_path, "a.nii", "b.nii", "manual/a.nii", "manual/c.nii", "extra/c.nii")
    dataset = load_dataset(tmp_path, tmp_path / "manual", tmp_path / "extra")
    assert get_path_pairs(dataset, tmp_path) == {"a.nii": "manual/a.nii", "b.nii": None, "extra/c.nii": None}
    assert [case.role for case in dataset.cases] == [Role.LABELED, Role.UNLABELED, Role.UNLABELED]
    assert not dataset.findings


@pytest.mark.parametrize(
    ("names", "code"),
    [
        (["a.nii", "b_gt.nii"], "label-without-scan"),
        (["p1/ct.nii", "p2/ct_seg.nii"], "label-without-scan"),
        (["a.nii", "a_gt.nii", "a.seg.nrrd"], "several-labels"),
        (["a.nii", "a.mha", "a_gt.nii"], "ambiguous-label"),
        (["p1/ct.nii", "p1/mr.nii", "p1/Segmentation.seg.nrrd"], "ambiguous-label"),
        (["images/a_0000.nii", "images/a_0001.nii", "images/b_0001.nii", "labels/a.nii"], "missing-sequence"),
    ],
)
def test_invalid_or_ambiguous_pairing_is_an_error(tmp_path, names, code):
    create_empty_files(tmp_path, *names)
    assert get_finding_codes(load_dataset(tmp_path)) == [code]


def test_ssl4mis_layout_applies_splits_and_skips_slice_copies(tmp_path):
    (tmp_path / "data" / "slices").mkdir(parents=True)
    for name in ("one", "two", "three", "slices/one_slice_0"):
        with h5py.File(tmp_path / "data" / f"{name}.h5", "w") as file:
            file["image"], file["label"] = create_noise(0), create_box_labels()
    (tmp_path / "val.list").write_bytes(b"two\r\n")
    (tmp_path / "test.list").write_text("three\n")
    (tmp_path / "train.list").write_text("one")
    for directory in (tmp_path, tmp_path / "data"):
        roles = {case.image_path.stem: case.role for case in load_dataset(directory).cases}
        assert roles == {"one": Role.LABELED, "two": Role.VALIDATION, "three": Role.TEST}


def test_labeled_patients_option_follows_training_list_order(tmp_path):
    for name in ("patient1_frame1", "patient2_frame1", "patient2_frame2", "patient3_frame1", "patient4_frame1"):
        create_empty_files(tmp_path, f"{name}.nii", f"{name}_gt.nii")
    (tmp_path / "train_slices.list").write_text(
        "patient3_frame1_slice_0\npatient2_frame2_slice_4\npatient1_frame1_slice_0"
    )
    (tmp_path / "test.list").write_text("patient4_frame1")
    cases = load_dataset(tmp_path, labeled_patients=2).cases
    assert {case.name: (case.role.value, bool(case.label_path)) for case in cases} == {
        "patient1_frame1": ("unlabelled", False),
        "patient2_frame1": ("labelled", True),
        "patient2_frame2": ("labelled", True),
        "patient3_frame1": ("labelled", True),
        "patient4_frame1": ("test", True),
    }


def test_slicer_scene_input_gives_import_hint(tmp_path):
    create_empty_files(tmp_path, "anna.mrb")
    assert ErrorHint.IMPORT_SLICER_SCENES in str(api.check(tmp_path))
    with pytest.raises(api.InputError, match="press Add folder"):
        api.check(tmp_path / "anna.mrb")


@pytest.mark.parametrize(
    ("name", "patient"),
    [
        ("patient001_frame12", "patient001"),
        ("site/sub-07/ses-2/t1", "sub-07"),
        ("anna_ES", "anna"),
        ("train/case01/frame12", "case01"),
        ("hippocampus_001", "hippocampus_001"),
        ("left_esophagus", "left_esophagus"),
    ],
)
def test_infer_patient_id_parses_case_name(name, patient):
    assert infer_patient_id(name) == patient


@pytest.mark.parametrize("directory", ["val", "valid", "Validation_set", "test_set", "site/testing"])
def test_infer_patient_id_ignores_split_directory(directory):
    training_directory = "site/train_set" if directory.startswith("site/") else "train_set"
    assert infer_patient_id(f"{directory}/anna_ES") == infer_patient_id(f"{training_directory}/anna_ED")


def test_split_directories_assign_roles(tmp_path):
    for scans, labels in [("imagesTr", "labelsTr"), ("imagesTs", "labelsTs"), ("val/images", "val/labels")]:
        create_empty_files(tmp_path, f"{scans}/{scans[-2:]}.nii", f"{labels}/{scans[-2:]}.nii")
    create_empty_files(tmp_path, "imagesTs/unannotated.nii")
    dataset = load_dataset(tmp_path)
    roles = {case.image_path.stem: case.role.value for case in dataset.cases}
    assert roles == {"Tr": "labelled", "Ts": "test", "es": "validation", "unannotated": "unlabelled"}
    assert get_finding_codes(dataset, "warning") == ["unlabelled-test-scans"]


def test_dataset_file_infers_patients_from_directories(tmp_path):
    (tmp_path / "set.yaml").write_text("cases: [all/anna/ED.nii, all/anna/ES.nii, all/ben/ED.nii, all/cy/ct.nii]")
    assert [case.patient for case in load_dataset(tmp_path / "set.yaml").cases] == ["anna", "anna", "ben", "cy/ct"]


def test_hold_out_patients_moves_all_cases_of_a_patient(tmp_path):
    for patient in range(5):
        create_empty_files(
            tmp_path, *(f"patient{patient}_frame{suffix}.nii" for suffix in ("1", "1_gt", "2", "2_gt", "3"))
        )
    roles = {}
    for case in load_dataset(tmp_path).hold_out_patients(2, seed=3).cases:
        roles.setdefault(case.patient, []).append(case.role.value)
    training = ["labelled", "labelled", "unlabelled"]
    held_out = ["validation", "validation", "ignored"]
    assert sorted(roles.values()) == [training] * 3 + [held_out] * 2


def test_dataset_file_accepts_windows_encodings_and_separators(tmp_path):
    save_image(create_noise(0), tmp_path / "scans" / "a b.nii")
    save_image(create_box_labels(), tmp_path / "manual" / "x.nii")
    text = (
        "Classes:\n  0: background\n  no: 1\n  2: on\n"
        "cases:\n- image: scans\\a b.nii\n  label: manual\\x.nii\n  patient: 007\n  role: Labeled\n"
    )
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "set.YML").write_text(text, encoding=encoding, newline="\r\n")
        report = api.check(tmp_path / "set.YML")
        assert report.can_train
        assert (report.cases[0].case.patient, [label_class.name for label_class in report.classes]) == (
            "007",
            ["no", "on"],
        )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("case:\n- a.nii", "Did you mean 'cases'"),
        ("cases:\n- image: a.nii\n  lable: b.nii", "case 1 .*Did you mean 'label'"),
        ("cases:\n- image: a.nii\n  role: validaton", "Did you mean 'validation'"),
        ("cases:\n- image: a.nii\n  image: b.nii", "line 3.*given twice"),
        ("cases:\n- label: a.nii", "needs an 'image'"),
        ("cases: [a.nii]\nclasses: {1: liver, 2: Liver}", "classes: '2: Liver' repeats a name"),
        ("cases: [a.nii]\nclasses: {1: liver, spleen: 1}", "classes: 'spleen: 1' repeats a name or a value"),
        ("cases: [a.nii]\nclasses: liver", "classes: 'liver' is invalid"),
        ("cases: [a.nii]\nclasses: {liver: one}", "classes: 'liver: one' is invalid"),
        ("cases: [a.nii]\nsegments: {Tumor: [a, b]}", "segments: 'Tumor: .*' is invalid"),
        ("cases:\n- {image: a.nii, value_names: {1: liver, 2: ''}}", "case 1, value_names: '2: ' is invalid"),
        ("cases:\n\t- a.nii", "line 2"),
        ("", "key: value"),
    ],
)
def test_dataset_file_error_names_invalid_entry(tmp_path, text, message):
    (tmp_path / "set.yaml").write_text(text)
    with pytest.raises(api.InputError, match=message):
        api.check(tmp_path / "set.yaml")


@requires_real_data
@pytest.mark.parametrize(
    ("name", "scan_count", "patient_count", "class_count"),
    [("acdc", 200, 100, 3), ("promise12_lowres", 50, 50, 1), ("hippocampus", 80, 80, 2)],
)
def test_real_datasets_pass_check_unmodified(name, scan_count, patient_count, class_count):
    report = api.check(REAL_DATA_DIRECTORY / name)
    assert report.can_train
    assert [summary.case.role for summary in report.cases] == [Role.LABELED] * scan_count
    assert (len({summary.case.patient for summary in report.cases}), len(report.classes)) == (
        patient_count,
        class_count,
    )


def test_case_names_are_deduplicated_and_subset_prefix_is_not_a_patient():
    cases = [Case(name, Path(), None, "", Role.UNLABELED) for name in ("a", "a", "a (2)", "a")]
    assert [case.name for case in deduplicate_case_names(cases)] == ["a", "a (2)", "a (2) (2)", "a (3)"]
    assert infer_patient_id("subset0/anna") != infer_patient_id("subset0/bert")
