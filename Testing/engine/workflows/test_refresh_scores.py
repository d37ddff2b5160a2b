"""Scores, reports, drafts and the slice cache are invalidated when the content of their inputs changes."""

import json
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

from dcclnet_core import api
from dcclnet_core.data.cache import SliceCache
from dcclnet_core.data.case_summary import summarize_case
from dcclnet_core.data.synthetic import write_phantom
from dcclnet_core.inference.model_file import load_model, save_model
from dcclnet_core.schemas.cases import Case, Role
from dcclnet_core.storage.change_detection.input_files import ChangeTokenCalculator
from dcclnet_core.storage.change_detection.stale_scores import list_pending_changes
from dcclnet_core.storage.evaluation_summary import EvaluationSummary
from dcclnet_core.storage.run_directory import RunDirectory

from support import (
    SMALL_SETTINGS,
    create_image,
    create_noise,
    load_voxel_array,
    save_dataset,
    save_dicom,
    save_image,
    snapshot_directory,
)

ROLE_BY_SEED = {0: "labelled", 1: "labelled", 12: "unlabelled", 13: "unlabelled", 14: "test", 15: "test"}


@pytest.fixture(scope="module")
def original_study(trained_run, tmp_path_factory):
    """Create a dataset and a finished run with test scores, a cross-validation and a review queue."""
    study = tmp_path_factory.mktemp("stale") / "study"
    cases = [
        {
            "image": write_phantom(seed, study / "scans", study / "labels"),
            "label": get_label_path(study, seed),
            "role": role,
        }
        for seed, role in ROLE_BY_SEED.items()
    ]
    options = {
        "steps": 1,
        "settings": SMALL_SETTINGS | {"learning_rate": 1e-5},
        "start_from": trained_run.model,
        "device": "cpu",
    }
    api.train(save_dataset(study / "data.yaml", cases), out=study / "run", **options)
    api.assess(study / "run", cross_validate=True, steps=1, device="cpu")
    api.review(study / "run", device="cpu")
    return study


@pytest.fixture
def study(original_study, tmp_path):
    return shutil.copytree(original_study, tmp_path / "study")


@pytest.fixture
def run(study):
    return RunDirectory(study / "run")


def get_scan_path(study, seed):
    return study / "scans" / f"phantom{seed:02}.nrrd"


def get_label_path(study, seed):
    return study / "labels" / f"phantom{seed:02}.seg.nrrd"


def shift_voxels(path):
    image = sitk.ReadImage(str(path))
    image[:, :, :] = sitk.GetImageFromArray(np.roll(load_voxel_array(path), 9, axis=2))
    save_image(image, path)


def scale_spacing(path, factor):
    image = sitk.ReadImage(str(path))
    image.SetSpacing([factor * length for length in image.GetSpacing()])
    save_image(image, path)


def collect_event_kinds(function, run):
    events = []
    function(run.path, on_event=events.append)
    return [event.kind for event in events]


def remove_input_records(path):
    record = json.loads(path.read_bytes())
    del record["inputs"]
    path.write_text(json.dumps(record | {"format_version": 4}))


def test_unchanged_content_is_not_recomputed_and_is_read_once_after_copy(study, run, monkeypatch):
    for path in (get_label_path(study, 14), get_label_path(study, 0), get_scan_path(study, 12)):
        save_image(sitk.ReadImage(str(path)), path)
    assert collect_event_kinds(api.assess, run) == collect_event_kinds(api.review, run) == []
    monkeypatch.setattr(
        "dcclnet_core.data.case_verification.read_scan_source", lambda source: pytest.fail(f"read {source}")
    )
    assert [summary.is_verified for summary in api.assess(run.path).sheets] == [True, True]
    baseline = snapshot_directory(run.path)
    assert collect_event_kinds(api.resume, run) == ["finished"]
    assert collect_event_kinds(api.review, run) == []
    assert snapshot_directory(run.path) == baseline
    assert not list_pending_changes(run)


@pytest.mark.parametrize("command", [api.assess, api.resume])
def test_changed_test_label_updates_scores_warnings_and_reports(study, run, command):
    expected = api.assess(run.path, names=True).sheets[0]
    content = get_label_path(study, 15).read_bytes()
    shift_voxels(get_label_path(study, 15))
    assert "may be outdated" in EvaluationSummary.load_preferred(run).summary
    command(run.path)
    summary = EvaluationSummary.load_preferred(run)
    assert summary.dice["phantom15"] < 0.6 < expected.dice["phantom15"]
    assert summary.suspects[0].name == "phantom15"
    assert summary.summary in run.report_path.read_text("utf-8")
    assert not run.named_report_path.exists()
    get_label_path(study, 15).write_bytes(content)
    command(run.path)
    assert EvaluationSummary.load_preferred(run).summary == expected.summary
    assert not EvaluationSummary.load_preferred(run).suspects
    assert expected.summary in str(api.resume(run.path))


def test_scores_reflect_removed_and_restored_labels(study, run):
    contents = {seed: get_label_path(study, seed).read_bytes() for seed in (14, 15)}
    get_label_path(study, 15).unlink()
    assert list(api.assess(run.path).sheets[0].dice) == ["phantom14"]
    get_label_path(study, 14).unlink()
    assert [summary.kind for summary in api.assess(run.path).sheets] == ["cross-validation"]
    get_label_path(study, 15).write_bytes(contents[15])
    api.resume(run.path)
    assert list(EvaluationSummary.load_preferred(run).dice) == ["phantom15"]


@pytest.mark.parametrize("command", [api.assess, api.resume])
def test_label_added_to_dataset_file_is_scored(study, run, command):
    record = json.loads(run.config_path.read_bytes())
    record["dataset"]["cases"][-1]["label"] = None  # Simulate a case that was listed without a label.
    run.config_path.write_text(json.dumps(record))
    case = {"image": "scans/phantom15.nrrd", "role": "test"}
    save_dataset(study / "data.yaml", [case])
    assert list(api.assess(run.path).sheets[0].dice) == ["phantom14"]
    save_dataset(study / "data.yaml", [case | {"label": "labels/phantom15.seg.nrrd"}])
    command(run.path)
    assert list(EvaluationSummary.load_preferred(run).dice) == ["phantom14", "phantom15"]


def test_later_label_option_applies_but_later_rename_does_not(study, run):
    expected = api.assess(run.path).sheets[0].dice
    label = sitk.ReadImage(str(get_label_path(study, 15)))
    label.SetOrigin((900, 900, 900))
    save_image(label, get_label_path(study, 15))
    assert list(api.assess(run.path).sheets[0].dice) == ["phantom14"]
    case = {"image": "scans/phantom15.nrrd", "label": "labels/phantom15.seg.nrrd", "role": "test"}
    save_dataset(study / "data.yaml", [case | {"label_header": "scan"}], segments={"organ": "liver"})
    assert api.assess(run.path).sheets[0].dice == expected


def test_scan_replaced_by_cropped_training_scan_is_not_scored(study, run):
    save_image(sitk.ReadImage(str(get_scan_path(study, 0)))[:, :, 1:], get_scan_path(study, 15))
    shutil.copyfile(get_label_path(study, 0), get_label_path(study, 15))
    events = []
    assert list(api.assess(run.path, on_event=events.append).sheets[0].dice) == ["phantom14"]
    assert "phantom15.nrrd now contains a copy of a scan that the model has seen" in events[-1].message


def test_copied_run_ignores_original_label_paths_in_dataset_file(original_study, study, run):
    case = {"image": get_scan_path(study, 15), "label": get_label_path(original_study, 15), "role": "test"}
    save_dataset(study / "data.yaml", [case])
    shift_voxels(get_label_path(study, 15))
    assert api.assess(run.path).sheets[0].dice["phantom15"] < 0.6


def test_changed_spacing_rescales_distances(study, run):
    baseline = EvaluationSummary.load_preferred(run).evaluation.mean.asd
    for seed in (14, 15):
        scale_spacing(get_scan_path(study, seed), 2)
        scale_spacing(get_label_path(study, seed), 2)
    assert api.assess(run.path).sheets[0].evaluation.mean.asd == pytest.approx(2 * baseline)


def test_changed_inference_config_triggers_rescoring_and_redrafting(run):
    model = load_model(run.model_path)
    save_model(
        run.model_path,
        replace(
            model, inference_config=replace(model.inference_config, use_flips=not model.inference_config.use_flips)
        ),
    )
    assert [summary.kind for summary in EvaluationSummary.load_all(run)] == ["cross-validation"]
    assert collect_event_kinds(api.assess, run) == ["scoring"]
    assert collect_event_kinds(api.review, run).count("drafted") == 2


def test_outdated_cross_validation_is_dropped_and_can_be_restored_or_repeated(study, run):
    content = get_label_path(study, 0).read_bytes()
    expected = api.assess(run.path).sheets[1].dice
    shift_voxels(get_label_path(study, 0))
    for _ in range(2):
        assessment = api.assess(run.path)
        assert [summary.kind for summary in assessment.sheets] == ["test"]
        assert "--cross-validate" in str(assessment)
    assert "cross-validated scans" not in run.report_path.read_text("utf-8")
    get_label_path(study, 0).write_bytes(content)
    assert api.assess(run.path).sheets[1].dice == expected
    shift_voxels(get_label_path(study, 0))
    assessment = api.assess(run.path, cross_validate=True, steps=1)
    assert assessment.sheets[1].is_verified
    assert not assessment.notes


@pytest.mark.parametrize("directory", ["scans", "labels"])
def test_scores_with_missing_inputs_are_retained_as_unverified(study, run, directory):
    expected = [summary.dice for summary in api.assess(run.path).sheets]
    (study / directory).rename(study / "unmounted")
    summaries = api.assess(run.path).sheets
    assert [summary.dice for summary in summaries] == expected
    assert all("could not be verified" in summary.summary for summary in summaries)
    assert "could not be verified" in run.report_path.read_text("utf-8")
    (study / "unmounted").rename(study / directory)
    assert collect_event_kinds(api.assess, run) == []
    assert EvaluationSummary.load_preferred(run).is_verified


def test_score_of_unreadable_scan_is_retained_during_rescoring(study, run):
    baseline = EvaluationSummary.load_preferred(run).dice
    get_scan_path(study, 14).write_bytes(b"truncated")
    shift_voxels(get_label_path(study, 15))
    summary = api.assess(run.path).sheets[0]
    assert summary.dice["phantom14"] == baseline["phantom14"]
    assert summary.dice["phantom15"] < 0.6
    assert "could not be verified: the files of 1 scan" in summary.summary


@pytest.mark.parametrize("changed_seed", [0, 15])
def test_legacy_scores_are_verified_or_recomputed(study, run, changed_seed):
    for kind in ("test", "cross-validation"):
        remove_input_records(run.get_scores_path(kind))
    shift_voxels(get_label_path(study, changed_seed))
    summaries = api.assess(run.path).sheets
    assert all(summary.is_verified for summary in summaries)
    is_test_case = ROLE_BY_SEED[changed_seed] == "test"
    assert len(summaries) == (2 if is_test_case else 1)
    assert (summaries[0].dice["phantom15"] < 0.6) == is_test_case


def test_legacy_results_are_retained_if_scans_are_missing(study, run):
    expected = api.assess(run.path).sheets[0].dice
    for path in (run.get_scores_path("test"), run.get_scores_path("cross-validation"), run.queue_path):
        remove_input_records(path)
    shutil.rmtree(study / "scans")
    test_summary, cross_validation_summary = api.assess(run.path).sheets
    assert test_summary.dice == expected
    assert not (test_summary.is_verified or cross_validation_summary.is_verified)
    assert len(api.review(run.path).entries) == 2


def test_legacy_scores_are_retained_if_scans_are_rejected(run, monkeypatch):
    def reject_scan(segmenter, source):
        raise api.InputError("scan-header", "The header may have been lost.")

    expected = api.assess(run.path).sheets[0].dice
    remove_input_records(run.get_scores_path("test"))
    monkeypatch.setattr("dcclnet_core.inference.segmenter.Segmenter.read_scan", reject_scan)
    for _ in range(2):
        summary = api.assess(run.path).sheets[0]
        assert summary.dice == expected
        assert not summary.is_verified


def test_earlier_rounds_are_rescored_on_corrected_label(original_study, study, run):
    data = study / "data.yaml"
    data.write_text(data.read_text().replace(str(original_study), str(study)))
    api.train(data, out=study / "next", steps=1, settings=SMALL_SETTINGS | {"learning_rate": 1e-5}, start_from=run.path)
    shift_voxels(get_label_path(study, 15))
    assessment = api.assess(study / "next")
    assert assessment.rounds[run.path].dice["phantom15"] < 0.6
    assert "of 2 shared test scans" in str(assessment)


def test_review_regenerates_only_drafts_that_are_deleted_or_outdated(study, run):
    baseline = {entry.name: entry for entry in api.review(run.path).entries}
    draft = run.drafts_directory / "phantom12.seg.nrrd"
    expected = load_voxel_array(draft)
    draft.unlink()
    assert collect_event_kinds(api.review, run) == ["drafting", "drafted"]
    assert np.array_equal(load_voxel_array(draft), expected)

    edited_content = draft.read_bytes() + b" "
    draft.write_bytes(edited_content)
    shutil.copyfile(get_scan_path(study, 13), get_scan_path(study, 12))
    entries = {entry.name: entry for entry in api.review(run.path).entries}
    assert entries["phantom13"] == baseline["phantom13"]
    assert entries["phantom12"].scan_hash == baseline["phantom13"].scan_hash
    regenerated_labels, expected_labels = (
        load_voxel_array(run.drafts_directory / entries[name].draft) for name in ("phantom12", "phantom13")
    )
    assert np.array_equal(regenerated_labels, expected_labels)
    assert draft.read_bytes() == edited_content


def test_legacy_queue_retains_edited_draft(study, run):
    remove_input_records(run.queue_path)
    draft = run.drafts_directory / "phantom12.seg.nrrd"
    draft.write_bytes(draft.read_bytes() + b" ")
    assert collect_event_kinds(api.review, run) == ["drafting", "drafted"]
    assert {entry.draft for entry in api.review(run.path).entries} == {draft.name, "phantom13.seg.nrrd"}


def test_draft_of_missing_scan_is_retained_during_redrafting(study, run):
    get_scan_path(study, 12).unlink()
    shift_voxels(get_scan_path(study, 13))
    assert collect_event_kinds(api.review, run) == ["warning", "drafting", "drafted"]
    queue = api.review(run.path)
    assert len(queue.entries) == 2
    assert all(map(queue.has_files, queue.entries))


def test_resume_rejects_changed_spacing(study, run):
    run.result_path.unlink()
    scale_spacing(get_scan_path(study, 12), 1.02)
    with pytest.raises(api.InputError, match=r"spacing has changed.*phantom12"):
        api.resume(run.path)


def test_slice_cache_is_invalidated_by_changed_spacing(trained_run, tmp_path):
    case = Case("scan", save_image(create_noise(0), tmp_path / "scan.nrrd"), None, "patient", Role.UNLABELED)
    model = load_model(trained_run.model)
    case_hash = summarize_case(case).case_hash
    with closing(SliceCache(tmp_path / "cache", model.preprocessing, model.classes, None)) as cache:
        volume = cache.add_case(case, case_hash).volume_mm3
        scale_spacing(case.image_path, 2)
        assert cache.add_case(case, case_hash).volume_mm3 == pytest.approx(8 * volume)


def test_change_token_covers_detached_data_and_every_dicom_slice(tmp_path):
    slices = save_dicom(create_image(create_noise(0)), tmp_path / "series")
    header = save_image(create_noise(0), tmp_path / "scan.mhd")
    for image, modified_path in ((slices[0], slices[3]), (header, tmp_path / "scan.raw")):
        case = Case("scan", image, None, "patient", Role.TEST)
        token = ChangeTokenCalculator().compute_token(case)
        assert ChangeTokenCalculator().compute_token(case) == token
        modified_path.write_bytes(modified_path.read_bytes() + b"\0")
        assert ChangeTokenCalculator().compute_token(case) != token
