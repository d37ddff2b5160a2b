"""A run finds its data, project, parent run and weights after they are renamed, moved or copied."""

import json
import shutil
from dataclasses import replace
from pathlib import PureWindowsPath

import pytest

from dcclnet_core import api
from dcclnet_core.config.loader import load_recipe
from dcclnet_core.data.run_config_loader import load_and_update_run_config, load_run_config
from dcclnet_core.data.synthetic import write_phantom
from dcclnet_core.schemas.cases import Case, Dataset, Role
from dcclnet_core.storage.change_detection.input_files import list_case_files
from dcclnet_core.storage.project import Project
from dcclnet_core.storage.run_config import RunConfig
from dcclnet_core.storage.run_directory import RunDirectory
from dcclnet_core.storage.run_locator import list_round_runs

from support import REPOSITORY_ROOT, TINY_SETTINGS, snapshot_directory

LAYOUTS = {
    "directories": ("scans/{}.nrrd", "labels/{}.nrrd", "runs/1"),
    "flat": ("{}.nrrd", "{}.seg.nrrd", "run"),
    "per-patient": ("{}/scan.nrrd", "{}/label.nrrd", "run"),
    "slicer": ("runs/date/scans/{}.nrrd", "segmentations/date/{}.seg.nrrd", "runs/date/run"),
}
parametrize_layouts = pytest.mark.parametrize("layout", LAYOUTS)


def write_run_config(root, layout, content="", data_root=None):
    """Store a run config over text files, since format 5 compares bytes. Return the run's relative path."""
    scan_pattern, label_pattern, run_path = LAYOUTS[layout]
    cases = []
    for name in "abcdefghijkl":
        scan, label = ((data_root or root) / pattern.format(name) for pattern in (scan_pattern, label_pattern))
        for path in (scan, label):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{content}{name}{path.name}{path.parent.name}")
        cases.append(Case(name, scan, label, name, Role.LABELED))
    (root / "weights").mkdir(parents=True)
    (root / "weights" / "encoder.safetensors").write_text(f"{content}weights")
    recipe = load_recipe("auto", {"encoder_weights": str(root / "weights" / "encoder.safetensors")})
    RunConfig(recipe, 0, "cpu", Dataset(tuple(cases))).save(RunDirectory(root / run_path))
    return run_path


def load_paths(run_path):
    run_config = load_run_config(RunDirectory(run_path))
    return [
        *(path for case in run_config.dataset.cases for path in list_case_files(case)),
        *run_config.weights_paths.values(),
    ]


def rebase_paths(paths, old_root, new_root):
    return [new_root / path.relative_to(old_root) if path.is_relative_to(old_root) else path for path in paths]


@parametrize_layouts
@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree])
@pytest.mark.parametrize("has_external_data", [False, True])
def test_paths_are_rebased_after_move_or_copy(tmp_path, layout, transfer, has_external_data):
    old_root = tmp_path / "study"
    new_root = tmp_path / "archive" / "2027" / "renamed"
    run_path = write_run_config(old_root, layout, data_root=tmp_path / "external" if has_external_data else None)
    expected = rebase_paths(load_paths(old_root / run_path), old_root, new_root)
    new_root.parent.mkdir(parents=True)
    transfer(old_root, new_root)
    assert load_paths(new_root / run_path) == expected


@parametrize_layouts
def test_copy_resolves_to_its_labels_after_edit_or_deletion(tmp_path, layout):
    old_root = tmp_path / "study"
    new_root = tmp_path / "copy"
    run_path = write_run_config(old_root, layout)
    expected = rebase_paths(load_paths(old_root / run_path), old_root, shutil.copytree(old_root, new_root))
    for label in expected[1:-1:2]:
        label.write_text("corrected")
    expected[1].unlink()
    assert load_paths(new_root / run_path) == expected


@parametrize_layouts
def test_run_moved_without_data_ignores_unrelated_study(tmp_path, layout):
    run_path = write_run_config(tmp_path / "study", layout)
    write_run_config(tmp_path / "other", layout, content="other")
    expected = load_paths(tmp_path / "study" / run_path)
    moved = (tmp_path / "study" / run_path).rename((tmp_path / "other" / run_path).with_name("moved"))
    assert load_paths(moved) == expected
    shutil.rmtree(tmp_path / "study")
    assert load_paths(moved) == expected


def test_updated_run_config_supports_a_second_move(tmp_path):
    old_root = tmp_path / "study"
    new_root = tmp_path / "renamed"
    expected = rebase_paths(load_paths(old_root / write_run_config(old_root, "directories")), old_root, new_root)
    old_root.rename(new_root)
    run = RunDirectory((new_root / "runs" / "1").rename(new_root / "best"))
    load_and_update_run_config(run)
    assert load_paths(run.path) == load_paths(run.path.rename(tmp_path / "alone")) == expected


def test_windows_paths_are_rebased(tmp_path):
    run = RunDirectory(tmp_path / write_run_config(tmp_path, "directories"))
    expected = load_paths(run.path)[:-1]

    def convert_paths(value):
        if isinstance(value, dict):
            return {convert_paths(key): convert_paths(item) for key, item in value.items()}
        if isinstance(value, list):
            return [convert_paths(item) for item in value]
        is_path = isinstance(value, str) and value.startswith(str(tmp_path))
        return str(PureWindowsPath(value.replace(str(tmp_path), "Q:/Study"))) if is_path else value

    run.config_path.write_text(json.dumps(convert_paths(json.loads(run.config_path.read_bytes()))))
    assert load_paths(run.path)[:-1] == expected


@pytest.mark.parametrize("version", "1234")
def test_legacy_format_accepts_moved_data_only_if_voxels_match(tmp_path, version):
    old_root, copy_root, unrelated_root = (tmp_path / name for name in ("study", "copy", "other"))
    for seed in range(4):
        write_phantom(seed, old_root / "scans", old_root / "labels" if seed < 2 else None)
    run = shutil.copytree(REPOSITORY_ROOT / "Testing" / "stored" / f"version{version}", old_root / "run")
    for path in run.glob("*.json"):
        path.write_text(path.read_text().replace("DATA", old_root.as_posix()))
    original_paths = load_paths(run)
    shutil.copytree(old_root, copy_root)
    shutil.copytree(old_root, unrelated_root)
    for seed in range(4):
        write_phantom(seed + 20, tmp_path / "new", tmp_path / "new").replace(
            unrelated_root / "scans" / f"phantom0{seed}.nrrd"
        )
    assert load_paths(copy_root / "run") == rebase_paths(original_paths, old_root, copy_root)
    assert load_paths(unrelated_root / "run") == original_paths
    moved = old_root.rename(tmp_path / "moved")
    assert load_paths(moved / "run") == rebase_paths(original_paths, old_root, moved)
    assert load_paths(unrelated_root / "run") == original_paths


def create_dataset(study, roles):
    cases = []
    for seed, role in enumerate(roles):
        scan = write_phantom(seed, study / "scans", study / "labels")
        label = None if role is Role.UNLABELED else study / "labels" / f"{scan.stem}.seg.nrrd"
        cases.append(Case(scan.stem, scan, label, scan.stem, role))
    return Dataset(tuple(cases))


@pytest.mark.parametrize(("transfer", "has_project"), [(shutil.move, False), (shutil.copytree, True)])
def test_commands_work_on_moved_or_copied_rounds(tmp_path, transfer, has_project):
    def train_round(study, name, dataset, parent_name=None, **options):
        options |= {
            "project": study / "project" if has_project else None,
            "start_from": study / "runs" / parent_name if parent_name else None,
            "settings": TINY_SETTINGS,
            "device": "cpu",
        }
        return api.train(dataset, out=study / "runs" / name, steps=2, **options)

    def stop_at_plan(event):
        if event.kind == "plan":
            raise KeyboardInterrupt

    old_root = tmp_path / "study"
    new_root = tmp_path / "moved"
    roles = [Role.LABELED, Role.LABELED, Role.UNLABELED, Role.TEST]
    dataset = create_dataset(old_root, roles)
    train_round(old_root, "1", dataset)
    with pytest.raises(KeyboardInterrupt):  # before the first checkpoint, so that resuming needs the parent's model
        train_round(old_root, "2", dataset, "1", on_event=stop_at_plan)
    transfer(old_root, new_root)
    original_snapshot = snapshot_directory(old_root)

    assert api.resume(new_root / "runs" / "2").finished
    assert [entry.name for entry in api.review(new_root / "runs" / "2").entries] == ["phantom02"]
    assessment = api.assess(new_root / "runs" / "2", cross_validate=True, steps=1)
    assert list(assessment.rounds) == [new_root / "runs" / "1", new_root / "runs" / "2"]
    assert all(summary.is_verified for summary in (*assessment.sheets, *assessment.rounds.values()))

    *training_cases, test_case = create_dataset(new_root, roles).cases
    train_round(new_root, "3", Dataset((*training_cases, replace(test_case, role=Role.LABELED))), "2")
    assert load_run_config(RunDirectory(new_root / "runs" / "3")).dataset.cases[-1].role is Role.TEST
    (new_root / "runs" / "2").rename(new_root / "runs" / "renamed")
    if has_project:
        project = Project((new_root / "project").rename(new_root / "renamed project"))
        assert list_round_runs(project)[0].path == new_root / "runs" / "1"
        assert load_run_config(RunDirectory(new_root / "runs" / "3")).project_directory == project.path
    assert [path.name for path in api.assess(new_root / "runs" / "3").rounds] == ["1", "renamed", "3"]
    assert snapshot_directory(old_root) == original_snapshot
