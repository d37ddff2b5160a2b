"""Datasets in the layouts of nnU-Net, the Decathlon, MONAI Label and TotalSegmentator."""

import json
import tracemalloc

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from dcclnet_core import api
from dcclnet_core.data.case_summary import read_case_labels
from dcclnet_core.data.discovery.loader import load_dataset
from dcclnet_core.errors import InputError
from dcclnet_core.io.label_reader import read_labels
from dcclnet_core.io.scan_reader import read_scan_source
from dcclnet_core.schemas.cases import Role
from dcclnet_core.schemas.label_classes import IGNORE_INDEX

from harness.layouts import (
    create_partial_label,
    save_datastore,
    save_masks,
    save_nnunet_dataset,
    write_json,
)
from support import (
    create_box_labels,
    create_image,
    create_noise,
    get_finding_codes,
    save_dataset,
    save_image,
    save_segmentation,
)


def get_classes(report):
    return [(label_class.value, label_class.name) for label_class in report.classes]


def read_targets(report):
    """Return the class indices that training would use, by case."""
    cases = [summary.case for summary in report.cases if summary.case.label_path]
    return {
        case.name: read_case_labels(case, read_scan_source(case.source)).to_class_indices(report.classes)
        for case in cases
    }


def check_with_round_trip(tmp_path, data, **options):
    """Check `data`, and assert that the YAML written by `check` gives an equivalent report."""
    path = tmp_path / f"written{len(list(tmp_path.glob('written*')))}.yaml"
    report = api.check(data, yaml=path, **options)
    reloaded_report = api.check(path)
    assert report.can_train, str(report)
    assert reloaded_report.classes == report.classes
    assert reloaded_report.can_train
    for first, second in zip(report.cases, reloaded_report.cases, strict=True):
        assert (first.case_hash, first.case.role) == (second.case_hash, second.case.role)
        assert first.case.options.modality == second.case.options.modality
    return report


def save_label_table(path, voxels, names):
    nifti = nibabel.load(save_image(voxels, path))
    entries = "".join(f'<Label Key="{value}" Alpha="1"><![CDATA[{name}]]></Label>' for value, name in names.items())
    table = (
        f"<CaretExtension><VolumeInformation><LabelTable>{entries}</LabelTable></VolumeInformation></CaretExtension>"
    )
    nifti = nibabel.Nifti1Image(np.asarray(nifti.dataobj), None, nifti.header)
    nifti.header.extensions.append(nibabel.nifti1.Nifti1Extension(0, table.encode()))
    nibabel.save(nifti, path)


@pytest.mark.parametrize("is_root", [True, False])
def test_dataset_json_provides_names_modality_and_ignore_label(tmp_path, is_root):
    root = save_nnunet_dataset(tmp_path / "Dataset001")
    data, labels = (root, None) if is_root else (root / "imagesTr", root / "labelsTr")
    report = check_with_round_trip(tmp_path, data, labels=labels)
    assert get_classes(report) == [(1, "liver"), (2, "spleen")]
    assert {summary.case.options.modality for summary in report.cases} == {"ct"}
    partial_label = create_partial_label()
    assert np.array_equal(read_targets(report)["a_0000"], np.where(partial_label == 3, IGNORE_INDEX, partial_label))


def test_case_hash_depends_on_ignored_voxels(tmp_path):
    root = save_nnunet_dataset(tmp_path)
    original_hash = api.check(root).cases[0].case_hash
    changed_label = create_partial_label()
    changed_label[0, 0, 0] = 3
    save_image(changed_label, root / "labelsTr" / "a.nii.gz")
    assert api.check(root).cases[0].case_hash != original_hash


@pytest.mark.parametrize(
    ("segments", "expected_classes", "expected_indices"),
    [
        ({"3": "cyst"}, [(1, "liver"), (2, "spleen"), (3, "cyst")], [1, 2, 3]),
        ({"3": "ignore"}, [(1, "liver"), (2, "spleen")], [1, 2, 0]),
        ({"liver": "hepar"}, [(1, "hepar"), (2, "spleen")], [1, 2, IGNORE_INDEX]),
        ({"liver": "ignore"}, [(2, "spleen")], [0, 1, IGNORE_INDEX]),
        ({"liver": "spleen"}, [(2, "spleen")], [1, 1, IGNORE_INDEX]),
        ({"liver": "spleen", "spleen": "liver"}, [(1, "spleen"), (2, "liver")], [1, 2, IGNORE_INDEX]),
    ],
)
def test_segments_option_overrides_dataset_json(tmp_path, segments, expected_classes, expected_indices):
    root = save_nnunet_dataset(tmp_path / "data")
    report = check_with_round_trip(tmp_path, root, segments=segments, modality="other")
    assert get_classes(report) == expected_classes
    assert report.cases[0].case.options.modality == "other"
    assert np.array_equal(read_targets(report)["a_0000"], np.array([0, *expected_indices])[create_partial_label()])


@pytest.mark.parametrize(
    ("options", "expected_classes", "expected_indices"),
    [
        ({"segments": {"2": "liver"}}, [(1, None), (2, "liver"), (3, None)], [1, 2, 3]),
        ({"segments": {"3": "liver", "2": "liver"}}, [(1, None), (2, "liver")], [1, 2, 2]),
        ({"segments": {"3": "liver", "1": "ignore"}}, [(2, None), (3, "liver")], [0, 1, 2]),
        ({"segments": {"1": "liver", "3": "1"}}, [(1, "liver"), (2, None)], [1, 2, 1]),
        ({"ignore_label": 2}, [(1, None), (3, None)], [1, IGNORE_INDEX, 2]),
    ],
)
def test_options_may_cover_subset_of_label_values(tmp_path, options, expected_classes, expected_indices):
    for seed, name in enumerate("ab"):
        save_image(create_noise(seed), tmp_path / "data" / f"{name}.nrrd")
        save_image(create_partial_label(), tmp_path / "data" / f"{name}_gt.nrrd")
    report = check_with_round_trip(tmp_path, tmp_path / "data", **options)
    assert get_classes(report) == expected_classes
    assert np.array_equal(read_targets(report)["b"], np.array([0, *expected_indices])[create_partial_label()])


def test_segments_option_on_declared_name_applies_to_its_value(tmp_path):
    case = {
        "image": save_image(create_noise(0), tmp_path / "a.nrrd"),
        "label": save_image(create_partial_label(), tmp_path / "gt.nrrd"),
    }
    path = save_dataset(tmp_path / "a.yaml", [case], classes={2: "liver", 3: "scratch"}, segments={"scratch": "ignore"})
    report = api.check(path)
    assert report.can_train
    assert get_classes(report) == [(1, None), (2, "liver")]
    assert not get_finding_codes(report, "warning")


def test_dataset_json_completes_dataset_yaml(tmp_path):
    root = save_nnunet_dataset(tmp_path)
    cases = [{"image": "imagesTr/a_0000.nii.gz", "label": "labelsTr/a.nii.gz"}]
    assert get_classes(api.check(save_dataset(root / "a.yaml", cases))) == [(1, "liver"), (2, "spleen")]
    report = api.check(save_dataset(root / "b.yaml", cases, classes={1: "hepar", 3: "cyst"}, modality="other"))
    assert get_classes(report) == [(1, "hepar"), (2, "spleen"), (3, "cyst")]
    assert report.cases[0].case.options.modality == "other"


@pytest.mark.parametrize(
    ("regions", "order", "expected_classes", "expected_indices"),
    [
        (
            {"organ": [1, 2, 3], "mass": [2, 3], "tumor": [2]},
            [1, 3, 2],
            [(1, "organ without mass"), (2, "tumor"), (3, "mass without tumor")],
            [1, 2, 3],
        ),
        ({"organ": [1, 2, 3], "tumor": 3}, [1, 2], [(1, "organ without tumor"), (2, "tumor")], [1, 1, 2]),
    ],
)
def test_regions_use_values_of_regions_class_order(tmp_path, regions, order, expected_classes, expected_indices):
    root = save_nnunet_dataset(tmp_path / "data", labels={"background": 0, **regions}, regions_class_order=order)
    report = check_with_round_trip(tmp_path, root)
    assert get_classes(report) == expected_classes
    assert np.array_equal(read_targets(report)["a_0000"], np.array([0, *expected_indices])[create_partial_label()])


def test_dataset_json_accepts_float_and_string_label_values(tmp_path):
    root = save_nnunet_dataset(tmp_path, labels={"background": 0.0, "liver": 1.0, "spleen": "2", "ignore": 3.0})
    assert get_classes(api.check(root)) == [(1, "liver"), (2, "spleen")]


def test_dataset_json_defaults_missing_structures_to_absent(tmp_path):
    root = save_nnunet_dataset(tmp_path)
    save_image(create_box_labels(1, 0), root / "labelsTr" / "b.nii.gz")
    assert api.check(root).can_train
    assert load_dataset(root).missing_structures == "absent"
    assert load_dataset(root, missing_structures="not-drawn").missing_structures == "not-drawn"


def test_dataset_json_channel_count_is_enforced(tmp_path):
    root = save_nnunet_dataset(tmp_path, channel_names={"1": "ADC", "0": "T2"})
    assert [finding.case for finding in api.check(root).errors] == ["a_0000", "b_0000"]
    assert "a_0001.nii.gz" in api.check(root).errors[0].message
    for seed, name in enumerate("ab", 5):
        save_image(create_noise(seed), root / "imagesTr" / f"{name}_0001.nii.gz")
    report = api.check(root)
    assert report.can_train
    assert [(summary.modality_count, summary.case.options.modality) for summary in report.cases] == [(2, "other")] * 2
    save_nnunet_dataset(root)
    assert "declares the channels CT, but" in api.check(root).errors[0].message


def test_nnunet_test_role_and_file_ending_are_applied(tmp_path):
    root = save_nnunet_dataset(tmp_path)
    save_image(create_noise(7), root / "imagesTs" / "c_0000.nii.gz")
    save_image(create_partial_label(), root / "labelsTs" / "c.nii.gz")
    save_image(create_box_labels(2, 1), root / "labelsTr" / "a.nrrd")
    report = api.check(root)
    assert report.can_train
    assert get_finding_codes(report, "warning") == ["other-file-ending"]
    assert [(summary.case.role, summary.case.options.ignore_label) for summary in report.cases][2] == (Role.TEST, 3)


@pytest.mark.parametrize("is_decathlon", [True, False])
@pytest.mark.parametrize("is_root", [True, False])
def test_training_list_pairs_and_selects_cases(tmp_path, is_decathlon, is_root):
    root = tmp_path / "Task05"
    for seed, name in enumerate(("p_0001", "p_0002", "p_0003")):
        channels = [create_image(create_noise(seed)), create_image(create_noise(seed + 10))]
        if is_decathlon:
            save_image(sitk.JoinSeries(channels), root / "imagesTr" / f"{name}.nii.gz")
        else:
            for index, channel in enumerate(channels):
                save_image(channel, root / "imagesTr" / f"{name}_{index:04}.nii.gz")
        save_image(create_box_labels(), root / "labelsTr" / f"{name}.nii.gz")
    names = "p_0001", "p_0002", "missing"
    dataset_json = {
        "modality": {"0": "T2", "1": "ADC"},
        "labels": {"0": "background", "1": "PZ", "2": "TZ"},
        "training": [{"image": f"./imagesTr/{name}.nii.gz", "label": f"./labelsTr/{name}.nii.gz"} for name in names],
        "test": [],
    }
    write_json(root / "dataset.json", dataset_json)
    data, labels = (root, None) if is_root else (root / "imagesTr", root / "labelsTr")
    report = check_with_round_trip(tmp_path, data, labels=labels)
    assert get_classes(report) == [(1, "PZ"), (2, "TZ")]
    assert [(summary.case.label_path.name, summary.modality_count) for summary in report.cases] == [
        ("p_0001.nii.gz", 2),
        ("p_0002.nii.gz", 2),
    ]
    assert np.array_equal(read_scan_source(report.cases[1].case.source).extra_modalities[0], create_noise(11))
    assert get_finding_codes(report, "warning") == ["listed-scan-missing", "unlisted-scans"]


def test_dataset_key_may_list_files_outside_root(tmp_path, monkeypatch):
    monkeypatch.setenv("STORE", str(tmp_path / "store"))
    for seed, name in enumerate(("z", "y")):
        save_image(create_noise(seed), tmp_path / "store" / "anna" / f"{name}.nii.gz")
    save_image(create_partial_label(), tmp_path / "store" / "annotation.nii.gz")
    entry = {"images": ["$STORE/anna/z.nii.gz", "../store/anna/y.nii.gz"], "label": "../store/annotation.nii.gz"}
    labels = {"background": 0, "liver": 1, "spleen": 2, "ignore": 3}
    dataset_json = {"channel_names": {"0": "CT", "1": "PET"}, "labels": labels, "dataset": {"anna": entry}}
    write_json(tmp_path / "data" / "dataset.json", dataset_json)
    report = check_with_round_trip(tmp_path, tmp_path / "data")
    assert get_classes(report) == [(1, "liver"), (2, "spleen")]
    assert [path.name for path in report.cases[0].case.source.file_paths] == ["z.nii.gz", "y.nii.gz"]


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"labels": {"background": 1, "liver": 0}}, "'background' must be 0"),
        ({"labels": {"background": 0, "liver": "one"}}, "'liver' must be an integer"),
        ({"labels": {"background": 0, "liver": 1, "ignore": 1}}, "'ignore' must be one value"),
        ({"labels": {"background": 0, "organ": [1, 2]}}, "regions_class_order"),
        ({"labels": {"background": 0, "a": 2, "b": [1, 2]}, "regions_class_order": [2, 1]}, "must come first"),
        ({"dataset": {"a": {"label": 3}}}, "does not name an image"),
        ({"file_ending": ".png"}, ".png files"),
    ],
)
def test_inconsistent_dataset_json_is_rejected(tmp_path, changes, expected_message):
    with pytest.raises(InputError, match=f"dataset.json.*{expected_message}"):
        load_dataset(save_nnunet_dataset(tmp_path, **changes))


def test_truncated_dataset_json_is_rejected_and_unrelated_one_is_skipped(tmp_path):
    path = save_nnunet_dataset(tmp_path) / "dataset.json"
    path.write_text(path.read_text()[:-9])
    with pytest.raises(InputError, match="cannot be read as JSON"):
        load_dataset(tmp_path)
    for content in ([1], {"labels": [["img0.png", 1]]}, {"labels": {"cat": 1}, "modality": "CT"}):
        path.write_text(json.dumps(content))
        assert load_dataset(tmp_path).classes == ()


def test_dataset_json_does_not_apply_to_unrelated_subdirectory(tmp_path):
    root = save_nnunet_dataset(tmp_path)
    save_image(create_noise(5), root / "other" / "c.nrrd")
    save_image(create_partial_label(), root / "other" / "c_gt.nrrd")
    assert get_classes(api.check(root / "other")) == [(1, None), (2, None), (3, None)]
    save_image(create_box_labels(), root / "custom" / "a.nrrd")
    assert "labels-not-described" in get_finding_codes(api.check(root / "imagesTr", labels=root / "custom"), "warning")


def test_datastore_uses_only_final_labels(tmp_path):
    root = save_datastore(tmp_path / "studies")
    for labels in (None, root / "labels", root / "labels" / "final"):
        report = check_with_round_trip(tmp_path, root, labels=labels)
        assert [summary.case.role for summary in report.cases] == [Role.LABELED, Role.LABELED, Role.UNLABELED]
        assert get_classes(report) == [(1, "liver"), (2, "spleen")]
        assert all(np.array_equal(target, create_box_labels()) for target in read_targets(report).values())
    with pytest.raises(InputError, match="results of a MONAI Label model"):
        load_dataset(root, root / "labels" / "original")
    (root / "datastore_v2.json").write_text("{")
    with pytest.raises(InputError, match=r"datastore_v2\.json is damaged"):
        load_dataset(root)
    (root / "datastore_v2.json").unlink()
    assert [case.label_path.parent.name if case.label_path else None for case in load_dataset(root).cases] == [
        "final",
        "final",
        None,
    ]


@pytest.mark.parametrize(("stored_values", "extra_info"), [((1, 2), {"model": "deepedit"}), ((2, 3), {})])
def test_label_info_is_matched_to_stored_values(tmp_path, stored_values, extra_info):
    """The Slicer client counts a leading background segment in `idx`, and not in the label map."""
    save_image(create_noise(0), tmp_path / "a.nii.gz")
    save_image(create_box_labels(*stored_values), tmp_path / "labels" / "final" / "a.nii.gz")
    info = {"label_info": [{"name": "liver", "idx": 2}, {"name": "spleen", "idx": 3}], **extra_info}
    write_json(tmp_path / "datastore_v2.json", {"objects": {"a": {"labels": {"final": {"info": info}}}}})
    assert get_classes(api.check(tmp_path)) == list(zip(stored_values, ("liver", "spleen"), strict=True))


def test_datastore_background_segment_is_not_a_class(tmp_path):
    save_image(create_noise(0), tmp_path / "a.nii.gz")
    save_segmentation(
        tmp_path / "labels" / "final" / "a.seg.nrrd", create_box_labels(), [("background", 1), ("liver", 2)]
    )
    write_json(tmp_path / "datastore_v2.json", {"objects": {}})
    assert get_classes(api.check(tmp_path)) == [(2, "liver")]


@pytest.mark.parametrize(
    ("scan", "directory", "labels", "names"),
    [
        ("{}/ct.nii.gz", "data/{}/segmentations", None, ("liver", "spleen")),
        ("{}/ct.nii.gz", "data/{}/segmentations", None, ("graft", "stent")),
        ("{}/ct.nii.gz", "data/{}/output", None, ("liver", "spleen")),
        ("{}/ct.nii.gz", "data/{}", None, ("liver", "spleen")),
        ("{}/FLAIR.nii.gz", "data/{}", None, ("brain", "lesion")),
        ("{}.nii.gz", "data/{}_seg", None, ("liver", "spleen")),
        ("{}.nii.gz", "manual/{}", "manual", ("graft", "stent")),
        ("{}_0000.nii.gz", "data/{}_segmentations", None, ("liver", "spleen")),
        ("{}/t2.nii.gz", "manual/{}/masks", "manual", ("graft", "stent")),
    ],
)
def test_mask_directory_is_one_label(tmp_path, scan, directory, labels, names):
    for seed, (patient, voxels) in enumerate({"s1": create_box_labels(), "s2": create_box_labels(0, 2)}.items()):
        save_image(create_noise(seed), tmp_path / "data" / scan.format(patient))
        save_masks(tmp_path / directory.format(patient), voxels, names)
    label_directory = tmp_path / labels if labels else None
    report = check_with_round_trip(tmp_path, tmp_path / "data", labels=label_directory)
    assert get_classes(report) == list(enumerate(names, 1))
    assert len(report.cases) == 2
    assert np.array_equal(list(read_targets(report).values()), [create_box_labels(), create_box_labels(0, 2)])


@pytest.mark.parametrize("delimiter", ";,")
def test_missing_mask_is_reported_and_split_table_is_applied(tmp_path, delimiter):
    for seed in range(3):
        save_image(create_noise(seed), tmp_path / f"s{seed}" / "ct.nii.gz")
        save_masks(tmp_path / f"s{seed}" / "segmentations", create_box_labels(), ("liver", "spleen"))
    table = "image_id;split\ns0;train\ns1;train\ns2;test\n".replace(";", delimiter)
    (tmp_path / "meta.csv").write_text(table, encoding="utf-8-sig")
    (tmp_path / "s1" / "segmentations" / "liver.nii.gz").unlink()
    report = api.check(tmp_path)
    assert get_finding_codes(report) == ["missing-structure"]
    assert report.cases[2].case.role is Role.TEST
    assert np.array_equal(read_targets(report)["s1/ct"], create_box_labels(0, 2))


def test_label_map_directories_are_not_mask_directories(tmp_path):
    for seed, name in enumerate(("liver", "spleen")):
        save_image(create_noise(seed), tmp_path / "named" / "images" / f"{name}.nii.gz")
        save_image(create_box_labels(1, 0), tmp_path / "named" / "labels" / f"{name}.nii.gz")
    assert [case.label_path.name for case in load_dataset(tmp_path / "named").cases] == [
        "liver.nii.gz",
        "spleen.nii.gz",
    ]
    save_image(create_noise(0), tmp_path / "rated" / "p1" / "ct.nii.gz")
    save_masks(tmp_path / "rated" / "p1" / "labels", create_box_labels(), ("rater1", "rater2"))
    save_image(create_noise(0), tmp_path / "orphans" / "images" / "site" / "case1.nii.gz")
    save_masks(tmp_path / "orphans" / "labels" / "site", create_box_labels(), ("case2", "case3"))
    assert all("label-without-scan" in get_finding_codes(api.check(tmp_path / name)) for name in ("rated", "orphans"))


def test_smaller_overlapping_mask_takes_precedence_and_cropped_masks_are_resampled(tmp_path):
    organ = (create_box_labels() == 1).astype(np.uint8)
    lesion = np.zeros_like(organ)
    lesion[1:3, 3:5, 5:9] = 255
    save_image(create_image(organ)[1:7, 2:6, 1:3], tmp_path / "masks" / "organ.nrrd")
    save_image(create_image(lesion)[5:10, 3:5, 1:4], tmp_path / "masks" / "lesion_mask.nrrd")
    case = {"image": save_image(create_noise(0), tmp_path / "a.nrrd"), "label": "masks"}
    report = api.check(save_dataset(tmp_path / "a.yaml", [case]))
    assert get_classes(report) == [(1, "lesion"), (2, "organ")]
    assert get_finding_codes(report, "warning") == ["overlapping-segments"]
    assert np.array_equal(read_targets(report)["a"], np.where(lesion, 1, 2 * organ))


@pytest.mark.parametrize(
    ("image", "expected_message"),
    [
        (create_image(create_box_labels()), "not a binary mask"),
        (create_image(create_box_labels(1, 0), origin=(0, 0, 9)), "is not aligned"),
    ],
)
def test_read_labels_names_unusable_mask(tmp_path, image, expected_message):
    save_masks(tmp_path, create_box_labels(), ("liver", "spleen"))
    save_image(image, tmp_path / "stomach.nii.gz")
    with pytest.raises(InputError, match=f"stomach.nii.gz.*{expected_message}"):
        read_labels(tmp_path)


def test_read_labels_memory_is_independent_of_mask_count(tmp_path):
    voxels = (np.arange(40 * 100 * 110) // 4000).astype(np.uint8).reshape(40, 100, 110)
    save_masks(tmp_path, voxels, [f"part{index:03}" for index in range(109)])
    tracemalloc.start()
    labels = read_labels(tmp_path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(labels.voxels, voxels)
    assert peak_bytes < 20 * voxels.size


def test_label_table_names_values_of_multilabel_file(tmp_path):
    for seed, (name, voxels) in enumerate({"a": create_box_labels(5, 1), "b": create_box_labels(5, 0)}.items()):
        save_image(create_noise(seed), tmp_path / "data" / f"{name}.nii.gz")
        save_label_table(tmp_path / "data" / f"{name}_seg.nii.gz", voxels, {1: "spleen", 2: "kidney", 5: "liver"})
    assert get_classes(check_with_round_trip(tmp_path, tmp_path / "data")) == [(1, "spleen"), (5, "liver")]
    report = check_with_round_trip(tmp_path, tmp_path / "data", segments={"5": "organ", "spleen": "ignore"})
    assert get_classes(report) == [(5, "organ")]


@pytest.mark.parametrize("name", ["segmentations", "total"])
def test_multilabel_file_pairs_with_sibling_scan_regardless_of_name(tmp_path, name):
    for seed in range(2):
        save_image(create_noise(seed), tmp_path / f"s{seed}" / "ct.nii.gz")
        save_label_table(tmp_path / f"s{seed}" / f"{name}.nii.gz", create_box_labels(), {1: "liver", 2: "spleen"})
    report = api.check(tmp_path)
    assert report.can_train
    assert list(read_targets(report)) == ["s0/ct", "s1/ct"]
    assert len(report.cases) == 2
    assert [list(case.volumes_ml) for case in api.measure(tmp_path).cases] == [["liver", "spleen"]] * 2


def test_dataset_json_overrides_label_table(tmp_path):
    root = save_nnunet_dataset(tmp_path / "data")
    save_label_table(root / "labelsTr" / "a.nii.gz", create_box_labels(), {1: "spleen", 2: "kidney", 5: "liver"})
    report = check_with_round_trip(tmp_path, root)
    assert get_classes(report) == [(1, "liver"), (2, "spleen")]
    assert np.array_equal(read_targets(report)["a_0000"], create_box_labels())


def test_scan_with_caret_extension_is_not_a_label(tmp_path):
    save_label_table(tmp_path / "a.nii.gz", create_noise(0), {0: "???"})
    save_image(create_box_labels(), tmp_path / "a_gt.nii.gz")
    assert np.array_equal(read_targets(api.check(tmp_path))["a"], create_box_labels())


def test_nnunet_v2_ignores_training_list(tmp_path):
    entry = {"image": "./imagesTr/a_0000.nii.gz", "label": "./labelsTr/a_0000.nii.gz"}
    report = api.check(save_nnunet_dataset(tmp_path, training=[entry]))
    assert report.can_train
    assert list(read_targets(report)) == ["a_0000", "b_0000"]


def test_training_list_may_name_only_first_channel(tmp_path):
    for seed in range(2):
        save_image(create_noise(seed), tmp_path / "imagesTr" / f"a_{seed:04}.nii.gz")
    save_image(create_box_labels(), tmp_path / "labelsTr" / "a.nii.gz")
    entry = {"image": "./imagesTr/a_0000.nii.gz", "label": "./labelsTr/a.nii.gz"}
    write_json(tmp_path / "dataset.json", {"modality": {"0": "T2", "1": "ADC"}, "training": [entry]})
    report = api.check(tmp_path)
    assert report.can_train
    assert [summary.modality_count for summary in report.cases] == [2]
