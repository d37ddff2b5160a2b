"""Select the scans to annotate next: by a trained model's uncertainty, or without a model by representativeness."""

import numpy as np

from dcclnet_core.active_learning.queue_entries import create_queue_entry
from dcclnet_core.active_learning.queue_refresh import refresh_queue
from dcclnet_core.active_learning.ranking import select_representative_scans
from dcclnet_core.data.checks.dataset_checks import check_dataset
from dcclnet_core.data.discovery.loader import StrPath, load_dataset, to_absolute_path
from dcclnet_core.data.run_config_loader import load_run_config
from dcclnet_core.errors import InputError, translate_exceptions
from dcclnet_core.messages import Message
from dcclnet_core.schemas.cases import Dataset, Role
from dcclnet_core.schemas.events import Event, EventCallback, ignore_event
from dcclnet_core.schemas.filenames import normalize_name
from dcclnet_core.storage.project import Project
from dcclnet_core.storage.review_queue import ReviewQueue
from dcclnet_core.storage.run_directory import RunDirectory

DEFAULT_SUGGESTION_COUNT = 5
_UNUSABLE_SCAN_CODES = ("unreadable-scan", "blank-scan")


def review(run_folder: StrPath, *, device: str = "auto", on_event: EventCallback = ignore_event) -> ReviewQueue:
    """Write a draft for each unlabeled scan of a run, and rank the scans by expected error.

    A draft whose model and scan are unchanged is reused.

    Args:
        run_folder: The run directory.
        device: `auto`, `cpu`, `cuda`, an indexed GPU such as `cuda:1`, or `mps`.
        on_event: Receives progress events and warnings.

    Returns:
        The review queue. Its `entries` are in rank order, and its `folder` is the directory of the drafts.

    Raises:
        InputError: The run has no model, or no readable unlabeled scan.
        EngineError: The disk is full, or memory is exhausted.
    """
    with translate_exceptions():
        run = RunDirectory(to_absolute_path(run_folder))
        run.require_model()
        queue = ReviewQueue.load_if_current(run)
        dataset = load_run_config(run).dataset
        if queue and queue.is_verified(dataset):  # A current queue needs neither the lock nor write access.
            return queue
        with run.acquire_lock():
            return refresh_queue(run, device, on_event)


def suggest(
    data: StrPath | Dataset,
    *,
    labels: StrPath | None = None,
    count: int = DEFAULT_SUGGESTION_COUNT,
    project: StrPath | None = None,
    on_event: EventCallback = ignore_event,
) -> ReviewQueue:
    """Select, without a model, the unlabeled scans that together with the labeled ones best represent a dataset.

    Args:
        data: A directory of scans, a dataset YAML or a `Dataset`.
        labels: The label directory. By default, labels are searched for in `data`.
        count: The maximum number of scans to suggest.
        project: A project directory whose test patients are excluded.
        on_event: Receives a warning for each unreadable or blank scan.

    Returns:
        A review queue without drafts, with at most one scan per patient.

    Raises:
        InputError: `count` is less than 1, `data` cannot be loaded, or it has no scan of an unlabeled patient.
        EngineError: Memory is exhausted.
    """
    with translate_exceptions():
        if count < 1:
            raise InputError("invalid-option", "count is {count}, but it must be at least 1.", count=count)
        dataset = load_dataset(data, labels)
        previous_rounds = Project(to_absolute_path(project)).read_rounds() if project else ()
        report = check_dataset(dataset, previous_rounds=previous_rounds)
        for finding in report.findings:
            if finding.code in _UNUSABLE_SCAN_CODES:
                on_event(Event("warning", Message("Warning: {cause}", cause=finding.message)))
        held_out_patients = {
            normalize_name(summary.case.patient) for summary in report.cases if not summary.case.role.is_training
        }
        summaries = [
            summary
            for summary in report.cases
            if summary.descriptor and normalize_name(summary.case.patient) not in held_out_patients
        ]
        is_labeled = [summary.case.role is Role.LABELED for summary in summaries]
        thumbnails = np.array([summary.descriptor.thumbnail for summary in summaries if summary.descriptor])
        patients = [normalize_name(summary.case.patient) for summary in summaries]
        selected_indices = select_representative_scans(patients, thumbnails, is_labeled, count) if summaries else []
        if not selected_indices:
            raise InputError(
                "no-unlabeled-patients",
                "There is no scan to suggest, because no readable scan belongs to a patient who is unlabeled and not "
                "held out. Add scans of other patients.",
            )
        return ReviewQueue(tuple(create_queue_entry(summaries[index]) for index in selected_indices))
