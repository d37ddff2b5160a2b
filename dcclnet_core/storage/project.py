"""The project directory, which records held-out patients and review decisions across training rounds.

Both records are append-only, so a crash can lose only the entry that was being written.
"""

import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from dcclnet_core.errors import InputError
from dcclnet_core.schemas.filenames import SEGMENTATION_EXTENSION
from dcclnet_core.utils.atomic_io import JsonLinesReader, append_json_line, read_json_lines
from dcclnet_core.utils.codec import decode, encode, stored_keys

PROJECT_FORMAT_VERSION = 2
RELEASE_CHOICE_KEY = "release"
"""The key of the choice that releases a held-out patient for training."""
ScanDigestsByPatient = dict[str, list[str]]
"""The digest of each scan, by patient ID."""
ReviewStatus = Literal["accepted", "skipped", "excluded"]


@stored_keys(
    "is_complete",
    "signatures",
    run_directory="run",
    training_patients="trained",
    validation_patients="validated",
    held_out_patients="aside",
)
@dataclass(frozen=True)
class Lineage:
    """The training, validation and held-out patients of a run and of the runs that it was warm-started from."""

    run_directory: str
    training_patients: ScanDigestsByPatient
    validation_patients: ScanDigestsByPatient
    held_out_patients: ScanDigestsByPatient
    is_complete: bool = True
    """False if an ancestor was a model file without its run directory, so that its patients are unknown."""
    signatures: dict[str, str] = field(default_factory=dict)
    """The encoded signature of each scan, by digest. Empty before run format 5 and project format 2."""


@stored_keys(
    status="verdict",
    scan_hash="scan",
    case_name="name",
    queue_id="queue",
    segment_names="segments",
    accepted_slices="slices",
    decision_id="key",
)
@dataclass(frozen=True)
class ReviewDecision:
    """The user's decision about one draft."""

    status: ReviewStatus
    scan_hash: str
    """The hash of the scan, which does not change when the scan is renamed or listed again."""
    case_name: str
    queue_id: str
    """The ID of the review queue in which the decision was made."""
    segment_names: tuple[str, ...] = ()
    accepted_slices: tuple[int, ...] = ()
    """The indices of the accepted slices. It is empty if the entire draft was accepted."""
    decision_id: str = field(default_factory=lambda: secrets.token_hex(4))


class Project:
    """Reads and appends the records in the project directory `path`, which is created on the first write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.accepted_directory = path / "accepted"
        self.rounds_path = path / "rounds.jsonl"
        self._decisions_path = path / "decisions.jsonl"
        self._decision_reader = JsonLinesReader(self._decisions_path)
        self._active_decisions: dict[str, ReviewDecision] = {}
        self._undone_decisions: dict[str, ReviewDecision | None] = {}

    def read_rounds(self) -> list[Lineage]:
        """Read the lineage of each round.

        Returns:
            The rounds, oldest first, without the held-out patients that were released afterwards.

        Raises:
            InputError: An entry has a newer format.
        """
        rounds: list[Lineage] = []
        for entry in self._check_format_versions(read_json_lines(self.rounds_path)):
            if released_digests := set(entry.get("released", ())):
                rounds = [_release_patients(lineage, released_digests) for lineage in rounds]
            else:
                rounds.append(decode(Lineage, entry))
        return rounds

    def add_round(self, lineage: Lineage) -> None:
        """Append `lineage` with only the test scans' signatures. The run directory stores those of all scans."""
        test_digests = {digest for digests in lineage.held_out_patients.values() for digest in digests}
        signatures = {digest: text for digest, text in lineage.signatures.items() if digest in test_digests}
        self._append_entry(self.rounds_path, encode(replace(lineage, signatures=signatures)))

    def release_held_out_scans(self, scan_digests: list[str]) -> None:
        """Allow training on the held-out patients that have any of `scan_digests`."""
        self._append_entry(self.rounds_path, {"released": scan_digests})

    def read_decisions(self) -> list[ReviewDecision]:
        """Read the decisions, parsing only the entries that were appended since the last call.

        Returns:
            The decisions that have not been undone, oldest first.

        Raises:
            InputError: An entry has a newer format.
        """
        for entry in self._check_format_versions(self._decision_reader.read_new_records()):
            if decision_id := entry.get("undone"):
                self._undone_decisions[decision_id] = self._active_decisions.pop(decision_id, None)
            else:
                self._active_decisions[entry["key"]] = decode(ReviewDecision, entry)
        return list(self._active_decisions.values())

    def get_undone_decision(self, decision_id: str) -> ReviewDecision | None:
        """Return the decision `decision_id` if it was undone as of the last `read_decisions`, and otherwise None."""
        return self._undone_decisions.get(decision_id)

    def record_decision(self, decision: ReviewDecision) -> None:
        """Append `decision`, and undo any earlier decision about the same scan."""
        previous_decisions = self.read_decisions()
        self._append_entry(self._decisions_path, encode(decision))
        for previous_decision in previous_decisions:
            if previous_decision.scan_hash == decision.scan_hash:
                self.undo_decision(previous_decision)

    def undo_decision(self, decision: ReviewDecision) -> None:
        """Record that `decision` is undone. Its label files are not deleted."""
        self._append_entry(self._decisions_path, {"undone": decision.decision_id})

    def get_label_path(self, decision: ReviewDecision, *, as_edited: bool = False) -> Path:
        """Return the path of a decision's label file.

        Args:
            decision: A decision that accepted a draft.
            as_edited: Whether to select the complete edited draft, including the slices that were not accepted.

        Returns:
            A path in `accepted_directory`, which may not exist.
        """
        stem = "draft" if as_edited else "accepted"
        return self.accepted_directory / decision.decision_id / f"{stem}{SEGMENTATION_EXTENSION}"

    def _append_entry(self, record_path: Path, entry: dict[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        append_json_line(record_path, {"format_version": PROJECT_FORMAT_VERSION} | entry, fsync=True)

    def _check_format_versions(self, entries: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        for entry in entries:
            if entry.pop("format_version") > PROJECT_FORMAT_VERSION:
                raise InputError(
                    "newer-format", "{path} was used by a newer DCCLNet. Update DCCLNet to open it.", path=self.path
                )
            yield entry


def _release_patients(lineage: Lineage, released_digests: set[str]) -> Lineage:
    held_out_patients = {
        patient: digests
        for patient, digests in lineage.held_out_patients.items()
        if released_digests.isdisjoint(digests)
    }
    return replace(lineage, held_out_patients=held_out_patients)
