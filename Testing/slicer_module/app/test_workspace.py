"""Relocation of stored paths after the workspace directory is moved."""

import shutil
from pathlib import Path

import slicer

from DCCLNetSlicerLib.app import slicer_api

from harness.table import add_labeled_scan, get_row_statuses


def test_workspace_relocates_row_and_bundle_paths_after_move(user, open_module, tmp_path):
    bundle_directory = tmp_path / "bundles"
    bundle_directory.mkdir()
    add_labeled_scan("anna")
    assert slicer.mrmlScene.WriteToMRB(str(bundle_directory / "anna.mrb"))
    slicer.mrmlScene.Clear()
    user.click(user.data.add_directory_button, bundle_directory)
    user.wait_until(user.get_table_rows)
    user.quit()
    slicer_api.set_setting("Folder", str(tmp_path / "other drive"))
    old_root = user.controller.workspace.root_directory
    new_root = shutil.move(old_root, tmp_path / "other drive" / old_root.name)

    user = open_module()
    user.click(user.data.add_directory_button, bundle_directory)
    assert get_row_statuses(user) == ["OK"]
    (row,) = user.controller.data_presenter.case_table.rows
    assert all(Path(path).is_relative_to(new_root) for path in (row.scan_path, row.label_path))
