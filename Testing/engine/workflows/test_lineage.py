"""Later training rounds: warm starts and held-out test patients."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from dcclnet_core import api, assess
from dcclnet_core.data.discovery.loader import load_dataset
from dcclnet_core.data.synthetic import PHANTOM_CLASSES, create_phantom, write_phantom
from dcclnet_core.inference.model_file import load_model
from dcclnet_core.io.label_writer import write_labels
from dcclnet_core.networks.factory import build_network
from dcclnet_core.planning.warm_start import get_warm_start_weights
from dcclnet_core.schemas.cases import Role
from dcclnet_core.schemas.label_classes import LabelClass
from dcclnet_core.service.data_jobs import export_cases
from dcclnet_core.storage.evaluation_summary import EvaluationSummary
from dcclnet_core.storage.project import Project
from dcclnet_core.storage.run_directory import RunDirectory
from dcclnet_core.utils.codec import encode

from support import SMALL_SETTINGS, save_dataset


@pytest.fixture
def create_dataset(tmp_path):
    def create(name, **entries_by_role):
        """Write a dataset YAML. Each entry is a phantom's seed, or a pair of seed and patient."""
        cases = []
        for role, entries in entries_by_role.items():
            for entry in entries:
                seed, patient = entry if isinstance(entry, tuple) else (entry, f"p{entry}")
                scan = write_phantom(seed, tmp_path / name, tmp_path / name)
                cases.append({"image": scan, "label": scan.with_suffix(".seg.nrrd"), "role": role, "patient": patient})
        return save_dataset(tmp_path / f"{name}.yaml", cases)

    return create


def read_training_case_names(result):
    return sorted(json.loads((result.model.parent / "plan.json").read_bytes())["fingerprints"])


def read_class_dice(result):
    summary = EvaluationSummary.load_preferred(RunDirectory(result.model.parent))
    return {name: score.dice for name, score in summary.evaluation.class_means.items()}


@pytest.mark.parametrize("option_name", ["start_from", "project"])
def test_held_out_patient_is_excluded_if_renamed_unlabeled_or_rescanned(
    train_tiny_model, create_dataset, tmp_path, option_name
):
    def train_round(name, data, previous_result):
        parent_model_path = previous_result.model if previous_result else None
        options = {"project": tmp_path / "project"} if option_name == "project" else {"start_from": parent_model_path}
        return train_tiny_model(name, data, steps=2, **options)

    first_result = train_round("round1", create_dataset("a", labelled=[0], unlabelled=[1], test=[5, 6]), None)
    second_result = train_round(
        "round2", create_dataset("b", labelled=[0, 1, (5, "renamed")], unlabelled=[2, (7, "renamed")]), first_result
    )
    assert read_training_case_names(second_result) == ["phantom00", "phantom01", "phantom02"]
    third_result = train_round(
        "round3", create_dataset("c", labelled=[0, (8, "P6")], unlabelled=[(7, "again"), 2], test=[5]), second_result
    )
    assert read_training_case_names(third_result) == ["phantom00", "phantom02"]
    assert "better on" in str(api.assess(third_result.model.parent)).splitlines()[-3]


def test_project_allows_reused_patient_names_and_release_of_held_out_patient(
    train_tiny_model, create_dataset, tmp_path
):
    project = tmp_path / "project"
    events = []
    train_tiny_model("round1", create_dataset("a", labelled=[0], test=[5]), steps=1, project=project)
    unrelated_dataset = create_dataset("b", labelled=[(10, "p0"), (11, "p5")])
    result = train_tiny_model("unrelated", unrelated_dataset, steps=1, project=project)
    assert len(read_training_case_names(result)) == 2
    combined_dataset = create_dataset("c", labelled=[0, 5])
    result = train_tiny_model("round2", combined_dataset, steps=1, project=project, on_event=events.append)
    assert len(read_training_case_names(result)) == 1
    (choice,) = (
        choice for event in events if event.kind == "finding" for choice in event.details["finding"]["choices"]
    )
    Project(project).release_held_out_scans(choice.partition("=")[2].split(","))
    assert len(read_training_case_names(train_tiny_model("round3", combined_dataset, steps=1, project=project))) == 2


def test_warm_start_is_rejected_if_ancestor_saw_test_patient_or_is_unknown(train_tiny_model, create_dataset, tmp_path):
    first_result = train_tiny_model("round1", create_dataset("a", labelled=[0], unlabelled=[1]), steps=1)
    second_result = train_tiny_model(
        "round2", create_dataset("b", labelled=[0, 2]), steps=1, start_from=first_result.model.parent
    )
    leaking_dataset = create_dataset("c", labelled=[0], test=[(1, "other name")])
    model_copy = shutil.copy(second_result.model, tmp_path / "copy.safetensors")
    for model in (second_result.model, model_copy):
        with pytest.raises(api.InputError, match="has seen the test patients other name"):
            train_tiny_model("round3", leaking_dataset, steps=1, start_from=model)
    (tmp_path / "round1" / "lineage.json").unlink()  # Run format 2 stored no lineage.
    with pytest.raises(api.InputError, match="has seen the test patients"):
        train_tiny_model("round3", leaking_dataset, steps=1, start_from=first_result.model)
    shutil.rmtree(tmp_path / "round2")
    unknown_lineage_result = train_tiny_model(
        "round3", create_dataset("d", labelled=[0]), steps=1, start_from=model_copy
    )
    for model in (model_copy, unknown_lineage_result.model):
        with pytest.raises(api.InputError, match="no record of the patients"):
            train_tiny_model("round4", leaking_dataset, steps=1, start_from=model)
    assert not (tmp_path / "round4").exists()


def test_warm_start_preserves_outputs_of_renumbered_classes(trained_run, tmp_path):
    classes = (LabelClass(1, "marker"), LabelClass(2, "vessel"), LabelClass(3, "Organ"), LabelClass(4, "lesion"))
    cases = []
    for seed, role in ((0, "labelled"), (1, "labelled"), (9, "test")):
        scan = write_phantom(seed, tmp_path, None)
        (_, labels, grid) = create_phantom(seed)
        labels = np.array([0, 3, 4, 2], np.uint8)[labels]
        labels[:, :3, :3] = 1
        write_labels(scan.with_suffix(".seg.nrrd"), labels, classes, grid, scan)
        cases.append({"image": scan, "label": scan.with_suffix(".seg.nrrd"), "role": role})
    data = save_dataset(tmp_path / "data.yaml", cases)
    settings = SMALL_SETTINGS | {"learning_rate": 1e-5}
    result = api.train(data, out=tmp_path / "run", steps=2, settings=settings, start_from=trained_run.model)
    dice = read_class_dice(result)
    assert min(dice[name] for name in ("vessel", "Organ", "lesion")) > 0.8 > dice["marker"]
    assert str(tmp_path).encode() not in result.model.read_bytes()
    assert load_model(result.model).training_metadata["warm_start"]


def test_warm_start_rejects_different_network_and_missing_model(train_tiny_model, trained_run, tmp_path):
    for model, cause in ((trained_run.model, "another network"), (tmp_path / "none", "does not exist")):
        with pytest.raises(api.InputError, match=cause):
            train_tiny_model(start_from=model)
    assert assess.main([str(tmp_path)]) == 2


def test_warm_start_preserves_outputs_of_newly_named_classes(trained_run):
    named_model = load_model(trained_run.model)
    unnamed_model = replace(
        named_model, classes=tuple(LabelClass(label_class.value) for label_class in named_model.classes)
    )
    weights = get_warm_start_weights(unnamed_model, build_network(named_model.architecture), named_model.classes)
    assert weights["decoder.head.weight"].equal(named_model.network.decoder.head.weight)


def test_scores_state_assumed_classes_of_unnamed_test_label(train_tiny_model, tmp_path):
    scans = [write_phantom(seed, tmp_path, tmp_path / "labels") for seed in (0, 9)]
    _, labels, grid = create_phantom(9)
    unnamed_label = tmp_path / "labels" / "unnamed.nrrd"
    write_labels(unnamed_label, labels, PHANTOM_CLASSES, grid, scans[1])
    cases = [
        {"image": scans[0], "label": tmp_path / "labels" / f"{scans[0].stem}.seg.nrrd"},
        {"image": scans[1], "label": unnamed_label, "role": "test"},
    ]
    result = train_tiny_model(data=save_dataset(tmp_path / "data.yaml", cases), steps=2)
    assert "taken to mean: 1 organ, 2 lesion" in api.assess(result.model.parent).sheets[0].summary


def test_export_retains_test_role_for_scans_of_test_patient(train_tiny_model, phantom_dataset, tmp_path):
    train_tiny_model(steps=1, project=tmp_path / "project")
    dataset = load_dataset(phantom_dataset)
    *remaining_cases, test_case = dataset.cases
    dataset = replace(dataset, cases=(replace(test_case, label_path=None, role=Role.UNLABELED), *remaining_cases))
    export_cases(
        print, dataset=encode(dataset), output_directory=tmp_path / "out", project_directory=tmp_path / "project"
    )
    exported = load_dataset(tmp_path / "out" / "dataset.yaml").cases
    assert [case.role for case in exported] == [Role.TEST, *(case.role for case in remaining_cases)]
