"""Time the Slicer module's widget on the test harness: latency and the longest UI stall per action. POSIX only."""

import json
import os
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "Testing"))

import slicer

from benchmarks.interfaces import create_symlinked_dataset, write_large_scan
from benchmarks.public_data import add_data_option, describe_platform, find_label_path, list_split_scans
from dcclnet_core.schemas.filenames import get_stem

from harness import application, scenes
from harness.user import SimulatedUser

_MIN_WAIT_SECONDS = 0.12  # slightly longer than one tick of the module's timer
_LONG_RUN_DAYS = 60
_EVENTS_PER_DAY = 4320


def measure_action(
    title: str, user: Any, action: Callable[[], object], is_done: Callable[[], object] | None = None
) -> None:
    """Run `action`, and print under `title` the time until `is_done` or, by default, until `user`'s module is idle."""
    is_done = is_done or (lambda: not user.controller.is_busy)
    start_time = time.perf_counter()
    previous_time = start_time
    action()
    longest_pause = 0.0
    while previous_time - start_time < _MIN_WAIT_SECONDS or not is_done():
        application.qt.QApplication.processEvents()
        now = time.perf_counter()
        longest_pause = max(longest_pause, now - previous_time)
        previous_time = now
        time.sleep(0.005)
    print(f"{title}: {time.perf_counter() - start_time:.2f} s, longest pause {longest_pause:.2f} s", flush=True)


def measure_review_round(user: Any, label_paths: dict[str, Path]) -> None:
    """Time a review round for `user`, with the reference labels in `label_paths` as the corrections."""
    review = user.controller.review_presenter
    measure_action("Next", user, user.review.next_button.click, lambda: review.draft_session)
    for _ in range(3):
        reference = scenes.resample_file_to_volume(
            label_paths[review.draft_session.entry.name], review.draft_session.scan_node
        )
        for value, segment in enumerate(review.draft_session.segmentation_node.GetSegmentation().GetSegmentIDs(), 1):
            scenes.set_segment_mask(
                review.draft_session.segmentation_node, segment, reference == value, review.draft_session.scan_node
            )
        measure_action(
            "Accept, to the next scan", user, user.review.toolbar.accept_button.click, lambda: review.draft_session
        )
    user.click(user.review.toolbar.done_button)
    measure_action("Retrain, with its drafts", user, user.review.retrain_button.click)
    measure_action("Volumes, 40 scans", user, user.scores.volumes_button.click)
    print(*user.get_messages(), *user.controller.scores_presenter.table_rows_by_run.values(), sep="\n")


def measure_long_run_reopening(events_path: Path) -> None:
    """Extend the history in `events_path` to that of a long run, and time opening the module on it."""
    lines = events_path.read_bytes().splitlines(keepends=True)
    progress_index = next(index for index, line in enumerate(lines) if json.loads(line)["kind"] == "progress")
    events_path.write_bytes(
        b"".join(
            (*lines[:progress_index], lines[progress_index] * _LONG_RUN_DAYS * _EVENTS_PER_DAY, *lines[progress_index:])
        )
    )
    start_time = time.perf_counter()
    user = SimulatedUser()
    print(f"open the module on a run of {_LONG_RUN_DAYS} days: {time.perf_counter() - start_time:.2f} s")
    measure_action("read its history", user, lambda: None, lambda: user.controller.train_presenter.run_summary)
    user.quit()


def run_benchmark(data_directory: Path, temporary_directory: Path) -> None:
    """Time each action on the ACDC scans in `data_directory`, with the workspace in `temporary_directory`."""
    os.environ["XDG_DATA_HOME"] = str(temporary_directory)
    os.environ["PATH"] = f"{application.write_launcher(temporary_directory).parent}{os.pathsep}{os.environ['PATH']}"
    application.start_application(temporary_directory)
    start_time = time.perf_counter()
    user = SimulatedUser()
    print(f"open the module: {time.perf_counter() - start_time:.2f} s")
    user.wait_until_idle()
    user.controller.setup_presenter.install_dependencies()
    user.wait_until_idle()

    scans = [scan for _, scan in list_split_scans(data_directory / "acdc", "train")]
    for copy_count in (1, 10):
        dataset_directory = create_symlinked_dataset(scans, temporary_directory / f"data{copy_count}", copy_count)
        measure_action(
            f"add and check a folder, {copy_count * len(scans)} volumes",
            user,
            partial(user.controller.data_presenter.add_directory, dataset_directory),
        )
        for row in user.controller.data_presenter.display_rows[:2]:
            measure_action("view a row of it", user, partial(user.controller.data_presenter.show_case, row.key))
        slicer.mrmlScene.Clear()

    volumes = [scenes.load_volume(scan) for scan in scans[:40]]
    for scan in scans[:14]:
        scenes.load_volume(find_label_path(scan), labelmap=True)
    user.wait_until_idle()
    measure_action("add and check the scene, 40 volumes", user, user.data.add_scene_button.click)
    for scan in scans[10:14]:
        user.click_row(get_stem(scan))
        user.select_item(user.data.row_editor.role_combo_box, "Test")
    user.train.minutes_spin_box.setValue(1)
    measure_action(
        "Train, to the first step",
        user,
        user.train.train_button.click,
        lambda: user.controller.train_presenter.can_stop,
    )
    measure_action("the rest of that minute", user, lambda: None, lambda: not user.controller.train_presenter.is_busy)
    measure_action("drafts of 26 volumes", user, lambda: None)
    user.wait_until_idle()
    measure_review_round(user, {get_stem(scan): find_label_path(scan) for scan in scans})
    for index, worker_state in enumerate(("cold", "warm", "warm")):
        user.controller.segment_presenter.select_volume(volumes[-1 - index])
        measure_action(f"Segment, one volume, {worker_state}", user, user.segment.segment_button.click)
    measure_action("Segment all, 23 volumes", user, user.segment.segment_all_button.click)
    for slice_count in (30, 300):
        volume = scenes.load_volume(
            write_large_scan(scans[0], temporary_directory / f"large{slice_count}.nii.gz", slice_count)
        )
        user.controller.segment_presenter.select_volume(volume)
        measure_action(f"Segment, 512x512x{slice_count}", user, user.segment.segment_button.click)
    user.quit()
    measure_long_run_reopening(user.controller.train_presenter.selected_run.run_directory.events_path)
    print(describe_platform())


def main() -> None:
    """Parse the command line and run the benchmark."""
    parser = ArgumentParser(description=__doc__)
    add_data_option(parser)
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_benchmark(parser.parse_args().data, Path(temporary_directory))


if __name__ == "__main__":
    main()
