"""Shared helpers for tests of the case table in the Scans panel."""

from harness import scenes
from support import create_box_labels, create_noise

LIVER_AND_SPLEEN_MASKS = {"liver": create_box_labels() == 1, "spleen": create_box_labels() == 2}


def add_labeled_scan(name, masks=LIVER_AND_SPLEEN_MASKS):
    scan = scenes.add_volume(create_noise(sum(name.encode())), name)
    segmentation = scenes.add_segmentation(scan, masks, f"{name} outline") if masks else None
    return scan, segmentation


def get_row_statuses(user):
    user.wait_until_idle()
    return [row[-1] for row in user.get_table_rows()]


def get_message_text(user):
    return " ".join(user.get_messages())


def find_choice_button(user, title):
    return next(
        button
        for row in user.data.findings_view.choice_buttons
        for button in row
        if button.visible and button.text == title
    )


def stage_table_cases(user):
    """Stage the case table as for an engine job, and return the resulting cases by name."""
    from DCCLNetSlicerLib.logic.dataset.input_staging import InputStager

    presenter = user.controller.data_presenter
    staging_directory = user.controller.workspace.create_temporary_directory()
    stager = InputStager(staging_directory, staging_directory)
    task = stager.write_dataset(presenter.case_table, presenter.case_table.rows, presenter.task_runner)
    while True:
        try:
            next(task)
        except StopIteration as stop:
            staged_dataset = stop.value
            staged_dataset.raise_if_incomplete()
            return {case.name: case for case in staged_dataset.dataset.cases}
