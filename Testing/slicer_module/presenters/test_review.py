"""The Review and Scores panels, driven by simulated clicks and keys, with the real engine in a subprocess."""

import csv
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import slicer

from dcclnet_core.data.case_summary import read_case_labels
from dcclnet_core.data.discovery.loader import load_dataset
from dcclnet_core.data.synthetic import PHANTOM_CLASSES, create_phantom, write_phantom
from dcclnet_core.io.label_writer import write_labels
from dcclnet_core.io.scan_reader import read_scan_source
from dcclnet_core.schemas.cases import Case, Role
from dcclnet_core.schemas.label_classes import IGNORE_INDEX
from DCCLNetSlicerLib.logic.run_store import TrainingRun
from DCCLNetSlicerLib.scene import display, nodes
from DCCLNetSlicerLib.views import dialogs

from harness import scenes
from harness.user import process_events
from support import SMALL_SETTINGS, permute_and_flip_axes, resample_to_reference, save_image, snapshot_directory


@pytest.fixture
def short_training_runs(monkeypatch):
    """Replace each minute of the time budget by 30 steps of a small network."""
    original_start = TrainingRun.start

    def start_short_run(run, engine, job_name, arguments):
        original_start(
            run,
            engine,
            job_name,
            arguments | {"minutes": None, "settings": SMALL_SETTINGS | {"steps": 30 * arguments["minutes"]}},
        )

    monkeypatch.setattr(TrainingRun, "start", start_short_run)


def correct_draft(draft, reference_path):
    """Overwrite the draft's segments with the reference label."""
    masks = scenes.resample_file_to_volume(reference_path, draft.scan_node)
    for label_class in PHANTOM_CLASSES:
        segmentation = draft.segmentation_node.GetSegmentation()
        segment = segmentation.GetSegmentIdBySegmentName(label_class.name) or segmentation.AddEmptySegment(
            "", label_class.name
        )
        scenes.set_segment_mask(draft.segmentation_node, segment, masks == label_class.value, draft.scan_node)


def read_training_targets(user, name, scan):
    case_table = user.controller.data_presenter.case_table
    (row,) = (row for row in case_table.rows if case_table.get_case_name(row) == name)
    case = Case(name, scan, Path(row.label_path), name, Role.LABELED)
    return read_case_labels(case, read_scan_source(case.source)).to_class_indices(PHANTOM_CLASSES)


def get_roles(user):
    return {row[0]: row[3] for row in user.get_table_rows()}


def get_red_slice_logic():
    return slicer.app.layout_manager.slice_logic


def test_two_rounds_of_training_review_retraining_and_scoring(
    open_module, app, short_training_runs, tmp_path, monkeypatch
):
    data_directory = tmp_path / "data"
    reference_directory = tmp_path / "reference"
    for seed in range(9):
        write_phantom(seed, data_directory, data_directory if seed < 4 else reference_directory)
    original_files = snapshot_directory(data_directory)
    user = open_module()
    user.track_module_selection()
    review = user.controller.review_presenter
    toolbar = user.review.toolbar
    user.click(user.data.add_directory_button, data_directory)
    user.wait_until_idle()
    for name in ("phantom02", "phantom03"):
        user.click_row(name)
        user.select_item(user.data.row_editor.role_combo_box, "Test")
    user.click(user.train.train_button)
    user.wait_until_idle()
    assert user.review.status_label.text.startswith("5 drafts to review") and user.review.table.widget.rowCount == 5, (
        user.get_messages()
    )
    accepted_name, skipped_name, excluded_name, pending_name, last_name = (
        entry.name for entry in review.queue_model.pending_entries
    )

    user.click(user.review.next_button)
    user.wait_until(lambda: toolbar.accept_button.visible and toolbar.accept_button.enabled)
    draft = review.draft_session
    assert (app.selected_module, app.segment_editor.segmentation_node, app.segment_editor.source_volume_node) == (
        "SegmentEditor",
        draft.segmentation_node,
        draft.scan_node,
    )
    assert nodes.get_display_name(draft.scan_node) == accepted_name
    assert draft.displayed_slice_index == draft.entry.uncertain_slice_indices[0]
    user.press_key("U")
    overlay = get_red_slice_logic().GetForegroundLayer().GetVolumeNode()
    assert overlay.GetDisplayNode().GetColorNode() and overlay not in nodes.list_volumes()
    slice_uncertainty = slicer.util.arrayFromVolume(overlay).sum(axis=(1, 2))
    assert f"slice {slice_uncertainty.argmax() + 1} of 10" in toolbar.status_label.text
    user.press_key("U")
    assert not overlay.GetScene()
    correct_draft(draft, reference_directory / f"{accepted_name}.seg.nrrd")
    for key in "KLE":
        user.press_key(key)
    assert review.draft_session.entry.name == pending_name
    user.click(toolbar.undo_button)
    user.wait_until(lambda: review.draft_session and review.draft_session.entry.name == excluded_name)
    user.press_key("E")
    user.click(toolbar.done_button)
    assert not toolbar.widget.visible
    assert np.array_equal(
        read_training_targets(user, accepted_name, data_directory / f"{accepted_name}.nrrd"),
        create_phantom(int(accepted_name[-2:]))[1],
    )

    user.quit()  # simulates a crash, which loses the scene and its case table
    slicer.mrmlScene.Clear()
    user = open_module()
    user.track_module_selection()
    review = user.controller.review_presenter
    user.click(user.data.add_directory_button, data_directory)
    user.wait_until_idle()
    assert [get_roles(user)[name] for name in (accepted_name, skipped_name, excluded_name, pending_name)] == [
        "Labelled",
        "Unlabelled",
        "Ignored",
        "Unlabelled",
    ]
    assert [row[4] for row in user.get_table_rows()[2:4]] == ["Kept for testing"] * 2
    assert [entry.name for entry in review.queue_model.pending_entries] == [pending_name, last_name]
    user.click(user.data.export_button, tmp_path)
    user.wait_until_idle()
    (exported,) = tmp_path.glob("DCCLNet-scans*")
    assert [case.role for case in load_dataset(exported / "dataset.yaml").cases].count(Role.TEST) == 2
    user.train.minutes_spin_box.setValue(4)
    user.wait_until(lambda: user.controller.train_presenter.options.minutes == 4, 5)
    user.click(user.review.retrain_button)
    user.wait_until_idle()
    run = user.controller.train_presenter.selected_run
    assert sorted(case.name for case in run.load_dataset().cases if case.role is Role.LABELED) == [
        "phantom00",
        "phantom01",
        accepted_name,
    ]
    assert "from an earlier model" in run.run_directory.log_path.read_text(encoding="utf-8")
    assert {entry.name for entry in review.queue_model.pending_entries} == {skipped_name, pending_name, last_name}

    user.click(user.review.next_button)
    user.wait_until(lambda: review.draft_session)
    correct_draft(review.draft_session, reference_directory / f"{review.draft_session.entry.name}.seg.nrrd")
    user.press_key("K")
    user.click(user.review.toolbar.done_button)
    user.click(user.review.retrain_button)
    user.wait_until_idle()
    newest, second, first = user.controller.scores_presenter.table_rows_by_run.values()
    assert [row[1] for row in (first, second, newest)] == ["2", "3", "4"] and user.scores.table.widget.rowCount == 3
    assert "±" in first[2] and "on 2 test scans" in newest[2] and not first[3] and "of 2 shared test scans" in newest[3]
    assert float(newest[2][:4]) > 0.85
    assert "Against the round before" in user.get_visible_text(user.scores.summary_widget)

    opened_paths = []
    monkeypatch.setattr(dialogs, "open_in_default_application", opened_paths.append)
    for include_names in (False, True):
        user.scores.include_names_check_box.setChecked(include_names)
        user.click(user.scores.report_button)
        user.wait_until_idle()
        assert ("phantom02" in opened_paths[-1].read_text(encoding="utf-8")) == include_names
    user.click(user.scores.volumes_button)
    user.wait_until_idle()
    user.click(user.scores.save_volumes_button, tmp_path / "volumes.csv")
    user.wait_until_idle()
    with (tmp_path / "volumes.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = {row["Case"]: row for row in csv.DictReader(file)}
    table = user.controller.scores_presenter.volume_table_node
    organ_milliliters = (create_phantom(0)[1] == 1).sum() * 1.5 * 1.5 * 5 / 1000
    assert (
        float(rows["phantom00"]["organ (ml)"])
        == pytest.approx(organ_milliliters, abs=1e-3)
        == float(table.GetCellText(0, 1))
    )
    assert len(rows) == table.GetNumberOfRows() == 9 and sum("draft" in row["Note"] for row in rows.values()) == 2
    assert snapshot_directory(data_directory) == original_files


@pytest.mark.parametrize(("order", "flips"), [((0, 1, 2), (False, False, True)), ((2, 0, 1), (True, True, False))])
def test_accept_saves_only_checked_slices_and_undo_restores_edits(user, tmp_path, order, flips):
    write_phantom(0, tmp_path / "reference", tmp_path / "reference")
    reference_path = tmp_path / "reference" / "phantom00.seg.nrrd"
    original = sitk.ReadImage(str(tmp_path / "reference" / "phantom00.nrrd"))
    file = save_image(permute_and_flip_axes(original, order, flips), tmp_path / "scan.nrrd")
    scan = scenes.load_volume(file)
    scenes.add_parent_transform(scan)
    user.track_module_selection()
    review = user.controller.review_presenter
    toolbar = user.review.toolbar
    user.click(user.review.suggest_button)
    user.wait_until_idle()
    user.click(user.review.next_button)
    user.wait_until(lambda: review.draft_session)
    correct_draft(review.draft_session, reference_path)
    for index in (0, 4, 7, 7):
        left, posterior, superior = original.TransformIndexToPhysicalPoint((20, 20, index))
        get_red_slice_logic().GetSliceNode().JumpSliceByOffsetting(
            *scenes.get_transform_to_world(scan).TransformPoint(-left, -posterior, superior)
        )
        user.press_key("C")
    assert toolbar.accept_button.text.startswith("Accept 2 checked slices")
    display.show_case(scenes.add_volume(np.ones((2, 2, 2), np.int16)), None)
    user.press_key("K")
    assert "not in view" in user.get_visible_text(toolbar.message_widget)
    user.click(toolbar.show_button)
    user.wait_until(lambda: not review.is_busy)
    user.press_key("K")
    user.wait_until_idle()

    expected = create_phantom(0)[1]
    expected[[1, 2, 3, 5, 6, 7, 8, 9]] = IGNORE_INDEX
    training_targets = sitk.GetImageFromArray(read_training_targets(user, "scan", file))
    training_targets.CopyInformation(sitk.ReadImage(str(file)))
    assert np.array_equal(resample_to_reference(training_targets, original), expected)
    assert user.get_table_rows()[0][3:] == ("Labelled", "Partly accepted") and not nodes.list_segmentations()

    user.click(user.review.undo_button)
    user.wait_until(lambda: review.draft_session)
    assert np.array_equal(
        scenes.sample_segment_masks(review.draft_session.segmentation_node, scan)["organ"],
        scenes.resample_file_to_volume(reference_path, scan) == 1,
    )
    assert toolbar.accept_button.text.startswith("Accept 2 checked slices")
    user.click(toolbar.done_button)
    user.click(user.data.add_scene_button)
    process_events(0.3)
    assert user.get_table_rows()[0][3] == "Unlabelled" and len(nodes.list_segmentations()) == 1


@pytest.fixture
def suggested_draft(user, tmp_path):
    """Open the first of two suggested scans. A third scan is labeled, but lacks the vessel class."""
    for seed in range(3):
        scan = write_phantom(seed, tmp_path / "data", tmp_path / "reference")
    _, labels, grid = create_phantom(2)
    write_labels(scan.with_suffix(".seg.nrrd"), labels * (labels < 3), PHANTOM_CLASSES[:2], grid, scan)
    user.track_module_selection()
    user.click(user.data.add_directory_button, tmp_path / "data")
    user.wait_until_idle()
    user.click(user.review.suggest_button)
    user.wait_until_idle()
    user.click(user.review.next_button)
    user.wait_until(lambda: user.controller.review_presenter.draft_session)
    return user.controller.review_presenter.draft_session


def test_accept_confirms_empty_draft_and_requires_displayed_draft(user, suggested_draft, tmp_path, app):
    toolbar = user.review.toolbar
    project = user.controller.workspace.project
    assert "Nothing is drawn" in user.click(toolbar.accept_button, False)[0]
    correct_draft(suggested_draft, tmp_path / "reference" / f"{suggested_draft.entry.name}.seg.nrrd")
    app.select_module("Data")
    user.press_key("K")
    app.select_module("SegmentEditor")
    editor = slicer.vtkMRMLSegmentEditorNode()
    editor.SetSingletonTag("SegmentEditor")
    editor = slicer.mrmlScene.AddNode(editor)
    other_segmentation = scenes.add_segmentation(suggested_draft.scan_node, {})
    editor.SetAndObserveSegmentationNode(other_segmentation)
    user.press_key("K")
    assert "not in view" in user.get_visible_text(toolbar.message_widget)
    editor.SetAndObserveSegmentationNode(suggested_draft.segmentation_node)
    editor.SetNodeReferenceID("SegmentationResultPreview", other_segmentation.GetID())
    user.press_key("K")
    assert "preview" in user.get_visible_text(toolbar.message_widget)
    editor.SetSingletonTag(None)
    slicer.mrmlScene.RemoveNode(editor)
    suggested_draft.scan_node.SetOrigin(np.add(suggested_draft.scan_node.GetOrigin(), (0, 0, 10)))
    user.press_key("K")
    assert "has been moved" in user.get_visible_text(toolbar.message_widget) and not project.read_decisions()


def test_new_class_resets_missing_structures_and_later_edits_and_overrides_persist(user, suggested_draft, tmp_path):
    name = suggested_draft.entry.name
    review = user.controller.review_presenter
    data_presenter = user.controller.data_presenter
    data_presenter.apply_choice("missing_structures=absent")
    correct_draft(suggested_draft, tmp_path / "reference" / f"{name}.seg.nrrd")
    user.press_key("N")
    user.press_key("N")
    assert review.draft_session.segmentation_node is suggested_draft.segmentation_node
    user.press_key("K")
    user.press_key("E")
    user.wait_until_idle()
    assert user.get_table_rows()[2][4] == "Segment missing"
    user.click_row(name)
    user.wait_until_idle()
    (row,) = data_presenter.selected_rows
    scan = data_presenter.case_table.get_scan_node(row)
    label = data_presenter.case_table.get_label_node(row)
    vessel = label.GetSegmentation().GetSegmentIdBySegmentName("vessel")
    scenes.set_segment_mask(label, vessel, scenes.sample_segment_masks(label, scan)["vessel"] & False, scan)
    user.wait_until_idle()
    user.click_row(next(row_name for row_name, role in get_roles(user).items() if role == "Ignored"))
    user.select_item(user.data.row_editor.role_combo_box, "Unlabelled")
    user.wait_until_idle()

    slicer.mrmlScene.Clear()
    user.click(user.data.add_directory_button, tmp_path / "data")
    user.wait_until_idle()
    assert sorted(get_roles(user).values()) == ["Labelled", "Labelled", "Unlabelled"]
    assert np.unique(read_training_targets(user, name, tmp_path / "data" / f"{name}.nrrd")).tolist() == [0, 1, 2]


def test_accepted_label_persists_after_workspace_is_moved(user, suggested_draft, tmp_path):
    name = suggested_draft.entry.name
    workspace = user.controller.workspace
    correct_draft(suggested_draft, tmp_path / "reference" / f"{name}.seg.nrrd")
    user.press_key("K")
    user.click(user.review.toolbar.done_button)
    user.wait_until_idle()
    previous_project_path = workspace.project.path
    user.controller.setup_presenter.change_workspace_directory(tmp_path / "elsewhere")
    previous_project_path.rename(workspace.project.path)
    user.controller.data_presenter.checker.schedule_check()
    user.wait_until_idle()
    assert len(workspace.project.read_decisions()) == 1 and get_roles(user)[name] == "Labelled"
    assert np.array_equal(
        read_training_targets(user, name, tmp_path / "data" / f"{name}.nrrd"), create_phantom(int(name[-2:]))[1]
    )
