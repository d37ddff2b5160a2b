"""The stored review queue: unlabeled scans ranked for annotation or for correction of their drafts."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dcclnet_core.schemas.cases import Case, Dataset, Role
from dcclnet_core.storage.change_detection.input_files import is_case_unavailable
from dcclnet_core.storage.change_detection.input_records import InputRecord
from dcclnet_core.storage.migrations import migrate
from dcclnet_core.storage.model_metadata import read_model_metadata
from dcclnet_core.storage.run_directory import RunDirectory
from dcclnet_core.utils.codec import decode, encode, stored_keys, stored_options
from dcclnet_core.utils.formatting import format_table

SUGGESTION_NOTE = "Together, these scans are the most like all the others. Outline them first."
_TABLE_HEADER = "Rank", "Scan", "Patient", "Expected error", "Least certain slices", "Note"


@stored_keys(
    "name",
    "patient",
    "expected_error",
    "note",
    "draft",
    "signature",
    scan_hash="identity",
    index_to_lps="placement",
    slice_count="depth",
    is_slice_order_reversed="is_reversed",
    focus_voxel_index="focus",
    uncertain_slice_indices="slices",
    uncertainty_filename="uncertainty",
)
@dataclass(frozen=True)
class QueueEntry:
    """One ranked scan, with the location and the files that a reviewer needs."""

    name: str
    patient: str
    scan_hash: str
    index_to_lps: list[list[float]]
    """The affine matrix from (slice, row, column, 1) to LPS coordinates in millimeters."""
    slice_count: int
    is_slice_order_reversed: bool
    """Whether the scan's file stores the slices in the opposite order to the slice indices here."""
    focus_voxel_index: tuple[int, ...]
    """The (slice, row, column) index to display first."""
    uncertain_slice_indices: tuple[int, ...] = ()
    """The indices of the most uncertain slices, by descending uncertainty."""
    expected_error: float | None = None
    note: str = ""
    draft: str = ""
    """The file name of the draft in the queue's directory."""
    uncertainty_filename: str = ""
    """The file name of the uncertainty map in the queue's directory."""
    signature: str = ""
    """The signature of the scan's voxels and geometry."""

    def get_slice_number(self, slice_index: int) -> int:
        """Convert `slice_index` to the slice's number in the file's order, counted from 1."""
        return self.slice_count - slice_index if self.is_slice_order_reversed else slice_index + 1

    @property
    def slice_numbers(self) -> str:
        """Return the numbers of the most uncertain slices, separated by commas."""
        return ", ".join(str(self.get_slice_number(index)) for index in self.uncertain_slice_indices)


@stored_options(required_keys=("model",), ignore_unknown_keys=True)
@stored_keys("entries", "inputs", weights_sha256="model", folder=None)
@dataclass(frozen=True)
class ReviewQueue:
    """Scans in order of review priority, with a record of the inputs from which they were ranked."""

    entries: tuple[QueueEntry, ...]
    weights_sha256: str = ""
    """The checksum of the weights that predicted the drafts."""
    folder: Path | None = None
    """The directory of the drafts, or None for suggestions that were made without a model. The name is public API."""
    inputs: InputRecord = field(default_factory=InputRecord)

    @classmethod
    def from_json(cls, stored: dict[str, Any], draft_directory: Path | None = None) -> "ReviewQueue":
        """Migrate and decode the queue `stored`, whose drafts, if it has any, are in `draft_directory`."""
        return replace(decode(cls, migrate("queue", stored)), folder=draft_directory)

    @classmethod
    def load_if_current(cls, run: RunDirectory) -> "ReviewQueue | None":
        """Load the queue of a run's current model.

        Args:
            run: The run directory.

        Returns:
            The queue, or None if there is none or if the model has changed since it was stored.

        Raises:
            InputError: The queue or the model cannot be read.
        """
        if not run.queue_path.exists():
            return None
        with run.open_record(run.queue_path) as stored:
            queue = cls.from_json(stored, run.drafts_directory)
        has_same_weights = queue.weights_sha256 == read_model_metadata(run.model_path)["weights_sha256"]
        return queue if has_same_weights and not queue.inputs.is_from_other_model(run.model_path) else None

    def has_files(self, entry: QueueEntry) -> bool:
        """Return whether the draft and the uncertainty map of `entry` exist."""
        if self.folder is None:
            return False
        return all((self.folder / name).is_file() for name in (entry.draft, entry.uncertainty_filename))

    def needs_refresh(self, dataset: Dataset) -> bool:
        """Return whether a draft was deleted, or an unlabeled scan of `dataset` was added or modified."""
        if not all(map(self.has_files, self.entries)):
            return True
        return bool(self.inputs.find_modified_cases(select_unlabeled_cases(dataset)))

    def is_verified(self, dataset: Dataset) -> bool:
        """Return whether every unlabeled scan of `dataset` is readable and unmodified, and every draft exists."""
        is_readable = all(record.is_readable for record in self.inputs.cases.values())
        return (
            is_readable
            and not any(map(is_case_unavailable, select_unlabeled_cases(dataset)))
            and not self.needs_refresh(dataset)
        )

    def to_json(self) -> dict[str, Any]:
        """Return the content of `queue.json`."""
        return {"model": self.weights_sha256} | encode(self)  # the file starts with this key

    def __str__(self) -> str:
        rows = [
            (str(rank), entry.name, entry.patient, f"{entry.expected_error or 0:.2f}", entry.slice_numbers, entry.note)
            for rank, entry in enumerate(self.entries, 1)
        ]
        if not self.folder:
            table = format_table(_TABLE_HEADER[:3], [row[:3] for row in rows])
            return f"{table}\n{SUGGESTION_NOTE}"
        return f"{format_table(_TABLE_HEADER, rows)}\nDrafts and their uncertainty: {self.folder}"


def select_unlabeled_cases(dataset: Dataset) -> list[Case]:
    """Return the unlabeled cases of `dataset`."""
    return [case for case in dataset.cases if case.role is Role.UNLABELED]
