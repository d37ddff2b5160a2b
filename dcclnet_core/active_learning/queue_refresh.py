"""Update a run's review queue after its model, scans or draft files have changed."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from dcclnet_core.active_learning.ranking import rank_by_expected_error
from dcclnet_core.data.case_verification import (
    VerificationResult,
    compute_case_signature,
    read_case_summary,
    verify_cases,
)
from dcclnet_core.data.run_config_loader import load_and_update_run_config
from dcclnet_core.errors import InputError
from dcclnet_core.io.scan_reader import read_scan_source
from dcclnet_core.messages import Message
from dcclnet_core.preprocessing.scan_descriptor import ScanDescriptor
from dcclnet_core.schemas.cases import Case
from dcclnet_core.schemas.events import Event, EventCallback
from dcclnet_core.schemas.filenames import normalize_name
from dcclnet_core.storage.change_detection.input_records import CaseRecord, InputRecord, compute_model_signature
from dcclnet_core.storage.model_metadata import read_model_metadata
from dcclnet_core.storage.output_manifest import OutputManifest
from dcclnet_core.storage.project import Project
from dcclnet_core.storage.review_queue import QueueEntry, ReviewQueue, select_unlabeled_cases
from dcclnet_core.storage.run_config import RunConfig
from dcclnet_core.storage.run_directory import RunDirectory
from dcclnet_core.utils.formatting import format_count, format_truncated_list


def refresh_queue(run: RunDirectory, device: str, on_event: EventCallback) -> ReviewQueue:
    """Generate a draft for each unlabeled scan that has no current one, and store the ranked queue.

    An edited draft is never deleted. The entry of a missing or unreadable scan is retained, with a warning.

    Args:
        run: A run that has a model. The caller must hold its lock.
        device: The device for inference.
        on_event: Receives progress events and warnings.

    Returns:
        The updated queue.

    Raises:
        InputError: The run has no unlabeled scans, or none of them has a draft or can be read.
    """
    run_config = load_and_update_run_config(run)
    cases = select_unlabeled_cases(run_config.dataset)
    if not cases:
        raise InputError(
            "no-unlabelled-scans",
            "{path} has no unlabeled scans, so there is nothing to review. Train with some.",
            path=run.path,
        )
    stored_queue = ReviewQueue.load_if_current(run)
    complete_entries = (
        [entry for entry in stored_queue.entries if stored_queue.has_files(entry)] if stored_queue else []
    )
    records = _collect_records(run, stored_queue, run_config) if stored_queue else {}
    verification = verify_cases(cases, records)
    changed_names = {case.name for case in verification.changed_cases}
    reusable_entries = {entry.name: entry for entry in complete_entries if entry.name not in changed_names}
    unverified_paths = [case.image_path for case in verification.unverified_cases if case.name in reusable_entries]
    if unverified_paths:
        message = Message(
            "Warning: missing or unreadable, so their drafts could not be verified: {paths}.",
            paths=format_truncated_list(unverified_paths),
        )
        on_event(Event("warning", message))

    if stored_queue and not changed_names:
        entries = tuple(reusable_entries.values())
    else:
        entries = _update_entries(run, cases, reusable_entries, verification, device, on_event)
    if not entries:
        raise InputError(
            "no-readable-scans",
            "None of the unlabeled scans of {path} can be read. Restore them to their original paths.",
            path=run.path,
        )
    inputs = InputRecord(compute_model_signature(run.model_path), verification.records)
    queue = ReviewQueue(entries, read_model_metadata(run.model_path)["weights_sha256"], run.drafts_directory, inputs)
    if queue != stored_queue:
        run.write_record(run.queue_path, queue.to_json())
    return queue


def _collect_records(run: RunDirectory, queue: ReviewQueue, run_config: RunConfig) -> dict[str, CaseRecord]:
    """Return the input records of `queue`, except those of entries whose files were deleted.

    A draft from before run format 5 has no signature, and so is regenerated. It gets a signature here if its scan is
    unchanged and either the draft was edited or a review decision refers to it.
    """
    records = dict(queue.inputs.cases)
    manifest = OutputManifest()
    cases = {case.name: case for case in run_config.dataset.cases}
    decisions = Project(run_config.project_directory).read_decisions() if run_config.project_directory else []
    decided_scan_hashes = {decision.scan_hash for decision in decisions if decision.queue_id == queue.weights_sha256}
    for entry in queue.entries:
        if not queue.has_files(entry):
            records.pop(entry.name, None)
        elif queue.inputs.is_legacy(entry.name):
            is_decided = entry.scan_hash in decided_scan_hashes
            if is_decided or not manifest.is_unedited_output(run.drafts_directory / entry.draft):
                summary = read_case_summary(cases[entry.name])
                if summary and summary.scan_hash == entry.scan_hash:
                    records[entry.name] = CaseRecord("", compute_case_signature(summary))
    return records


def _update_entries(
    run: RunDirectory,
    cases: Sequence[Case],
    reusable_entries: Mapping[str, QueueEntry],
    verification: VerificationResult,
    device: str,
    on_event: EventCallback,
) -> tuple[QueueEntry, ...]:
    """Generate drafts for the `cases` that are not in `reusable_entries`, and return all entries in rank order."""
    reusable_filenames = {
        filename for entry in reusable_entries.values() for filename in (entry.draft, entry.uncertainty_filename)
    }
    OutputManifest().delete_unedited_outputs(run.drafts_directory, excluded_names=reusable_filenames)
    pending_cases = [case for case in cases if case.name not in reusable_entries]
    entry_by_name = dict(reusable_entries)
    thumbnails = {}
    for entry, thumbnail in _generate_drafts(run, pending_cases, device, on_event):
        entry_by_name[entry.name] = entry
        thumbnails[entry.name] = thumbnail
        verification.set_signature(entry.name, entry.signature)
    for case in cases:
        if case.name in reusable_entries:
            with suppress(InputError):
                thumbnails[case.name] = ScanDescriptor.from_scan(read_scan_source(case.source)).thumbnail
    if not thumbnails:
        return tuple(reusable_entries.values())

    entries = [entry_by_name[case.name] for case in cases if case.name in entry_by_name]
    zero_thumbnail = np.zeros_like(next(iter(thumbnails.values())))  # An unreadable scan has a similarity of 0.
    ranked_indices = rank_by_expected_error(
        [entry.expected_error or 0 for entry in entries],
        [normalize_name(entry.patient) for entry in entries],
        np.array([thumbnails.get(entry.name, zero_thumbnail) for entry in entries]),
    )
    return tuple(entries[index] for index in ranked_indices)


def _generate_drafts(
    run: RunDirectory, cases: Sequence[Case], device: str, on_event: EventCallback
) -> Iterator[tuple[QueueEntry, NDArray]]:
    # These modules import torch, which a current queue does not need.
    from dcclnet_core.active_learning.draft_generation import generate_draft
    from dcclnet_core.inference.model_file import load_model
    from dcclnet_core.inference.segmenter import Segmenter
    from dcclnet_core.runtime.process_settings import enable_memory_reuse

    segmenter = Segmenter(load_model(run.model_path), device)
    manifest = OutputManifest()
    on_event(Event("drafting", f"Drafting {format_count(len(cases), 'scan')}."))
    with enable_memory_reuse(segmenter.runtime.device):
        for number, case in enumerate(cases, 1):
            try:
                yield generate_draft(case, segmenter, run.drafts_directory, manifest)
            except InputError as error:
                message = Message("Warning: {case_name} has no draft. {cause}", case_name=case.name, cause=error)
                on_event(Event("warning", message))
            on_event(Event("drafted", f"Drafted {number} of {len(cases)} scans.", {"progress": number / len(cases)}))
