"""The layout of a run directory, with its lock, event log and versioned JSON records."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from dcclnet_core.errors import InputError
from dcclnet_core.messages import Message
from dcclnet_core.schemas import events
from dcclnet_core.storage.output_manifest import OutputManifest
from dcclnet_core.utils.atomic_io import PARTIAL_FILE_PREFIX, append_json_line, write_json
from dcclnet_core.utils.file_lock import acquire_file_lock, is_lock_held

RUN_FORMAT_VERSION = 5
MODEL_FILE_NAME = "model.safetensors"
ScoreKind = Literal["test", "cross-validation", "validation"]
SCORE_KINDS: tuple[ScoreKind, ...] = get_args(ScoreKind)
"""The kinds of scores, from the most reliable to the least."""
_LOCK_FILE_NAME = "trainer.lock"
_OS_METADATA_FILE_NAMES = (".DS_Store", "Thumbs.db", "desktop.ini")
_LOG_FORMATTER = logging.Formatter("%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")


class _RunLogHandler(logging.FileHandler):
    """Appends to `train.log`. Write errors, such as a full disk, propagate instead of being printed and ignored."""

    def __init__(self, path: Path) -> None:
        # `FileHandler` removes `..` lexically, which selects another directory if it follows a symbolic link.
        super().__init__(path.resolve(), encoding="utf-8", errors="backslashreplace")
        self.setFormatter(_LOG_FORMATTER)

    def handleError(self, record: logging.LogRecord) -> None:
        raise  # `emit` calls this method from its `except` block


@dataclass(frozen=True)
class RunDirectory:
    """The directory of one training run. The files that its properties name need not exist."""

    path: Path

    @property
    def config_path(self) -> Path:
        """Return the path of the stored `RunConfig`."""
        return self.path / "run.json"

    @property
    def plan_path(self) -> Path:
        """Return the path of the settings that were derived from the dataset."""
        return self.path / "plan.json"

    @property
    def result_path(self) -> Path:
        """Return the path of the stored `TrainingResult`."""
        return self.path / "result.json"

    @property
    def dataset_report_path(self) -> Path:
        """Return the path of the dataset check's report."""
        return self.path / "data.json"

    @property
    def lineage_path(self) -> Path:
        """Return the path of the stored `Lineage`."""
        return self.path / "lineage.json"

    @property
    def report_path(self) -> Path:
        """Return the path of the HTML report without case names."""
        return self.path / "report.html"

    @property
    def named_report_path(self) -> Path:
        """Return the path of the HTML report with case names."""
        return self.path / "report-with-names.html"

    @property
    def queue_path(self) -> Path:
        """Return the path of the stored `ReviewQueue`."""
        return self.path / "queue.json"

    @property
    def drafts_directory(self) -> Path:
        """Return the directory of the review queue's drafts and uncertainty maps."""
        return self.path / "drafts"

    def get_scores_path(self, kind: ScoreKind) -> Path:
        """Return the path of the stored `EvaluationSummary` of `kind`."""
        return self.path / f"{kind}-scores.json"

    @property
    def outdated_cross_validation_path(self) -> Path:
        """Return the path to which cross-validation scores are moved when their inputs change."""
        return self.path / "cross-validation-scores.outdated.json"

    @property
    def preview_path(self) -> Path:
        """Return the path of the training preview image."""
        return self.path / "preview.png"

    @property
    def events_path(self) -> Path:
        """Return the path of the run's events, in JSON Lines format."""
        return self.path / "events.jsonl"

    @property
    def log_path(self) -> Path:
        """Return the path of the human-readable log."""
        return self.path / "train.log"

    @property
    def checkpoint_path(self) -> Path:
        """Return the path of the latest checkpoint."""
        return self.path / "checkpoint.pt"

    @property
    def previous_checkpoint_path(self) -> Path:
        """Return the path of the fallback checkpoint."""
        return self.path / "checkpoint.previous.pt"

    @property
    def corrupt_checkpoint_path(self) -> Path:
        """Return the path to which an unreadable checkpoint is moved."""
        return self.path / "checkpoint.damaged"

    @property
    def model_path(self) -> Path:
        """Return the path of the exported model."""
        return self.path / MODEL_FILE_NAME

    @property
    def cache_directory(self) -> Path:
        """Return the directory of the preprocessed cases."""
        return self.path / "cache"

    @property
    def stop_file_path(self) -> Path:
        """Return the path of the file whose creation asks the trainer to stop."""
        return self.path / "stop"

    def contains_run(self) -> bool:
        """Return whether a run has been started in the directory."""
        return self.config_path.is_file() and (self.events_path.is_file() or (self.path / _LOCK_FILE_NAME).is_file())

    def is_locked(self) -> bool:
        """Return whether a process holds the run's lock."""
        return is_lock_held(self.path / _LOCK_FILE_NAME)

    def require_model(self) -> None:
        """Raise `InputError` unless the directory contains a run with an exported model."""
        if not (self.contains_run() and self.model_path.is_file()):
            raise InputError(
                "run-not-found",
                "{path} contains no run with a model. Specify the directory that was passed to train --out.",
                path=self.path,
            )

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold the run's lock for the duration of the block. Raise `InputError` if it is already held."""
        error_message = Message(
            "Another trainer is working in {path}. Let it finish, or end it by creating {stop_file_path}.",
            path=self.path,
            stop_file_path=self.stop_file_path,
        )
        with acquire_file_lock(self.path / _LOCK_FILE_NAME, error_message=error_message):
            yield

    @contextmanager
    def acquire_for_new_run(self) -> Iterator[None]:
        """Create and lock the directory for a new run.

        If the block raises `InputError` before the plan is stored, the run's files are deleted again.

        Raises:
            InputError: The directory is locked, or already contains a run or other files.
        """
        directory_existed = self.path.exists()
        if not (self.path / _LOCK_FILE_NAME).exists():
            self._require_unused()
        self.path.mkdir(parents=True, exist_ok=True)
        is_rejected = False
        try:
            with self.acquire_lock():
                self._require_unused()
                try:
                    yield
                except InputError:
                    is_rejected = not self.plan_path.exists()
                    raise
        finally:
            if is_rejected:  # after the lock is released, since Windows cannot delete an open file
                self.delete_run_files(remove_directory=not directory_existed)

    def record_event(self, event: events.Event) -> None:
        """Append `event` to `events.jsonl`, and its message to `train.log`."""
        append_json_line(self.events_path, event.to_json())
        self.append_to_log(event.message)

    def append_to_log(self, text: str) -> None:
        """Append `text` to `train.log`, after the local time."""
        # The handler belongs to no logger, so neither another run nor the application's logging configuration affects
        # this file. It is closed after each record, because Windows cannot rename a directory with an open file.
        with closing(_RunLogHandler(self.log_path)) as handler:
            handler.handle(logging.LogRecord(__name__, logging.INFO, __file__, 0, text, args=None, exc_info=None))

    def write_record(self, path: Path, content: dict[str, Any]) -> None:
        """Write `content` to `path` atomically as JSON, with the current `format_version`."""
        write_json(path, {"format_version": RUN_FORMAT_VERSION} | content)

    @contextmanager
    def open_record(self, path: Path) -> Iterator[dict[str, Any]]:
        """Read a JSON record, and report decoding errors in the block as corruption of that file.

        Args:
            path: A file that `write_record` wrote.

        Yields:
            Its content, without `format_version`.

        Raises:
            InputError: The file is corrupt, or has a newer format.
            OSError: The file cannot be read.
        """
        try:
            content = json.loads(path.read_bytes())
            if content.pop("format_version") > RUN_FORMAT_VERSION:
                raise InputError(
                    "newer-format", "{path} was made by a newer DCCLNet. Update DCCLNet to open it.", path=self.path
                )
            yield content
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(
                "corrupt-record", "{path} is damaged. Restore it from a backup, or start a new run.", path=path
            ) from error

    def read_case_summaries(self) -> dict[str, dict[str, Any]]:
        """Return the cases of `data.json` by name. There are none before format 3."""
        if not self.dataset_report_path.exists():
            return {}
        with self.open_record(self.dataset_report_path) as stored:
            return {summary["name"]: summary for summary in stored["cases"]}

    def _require_unused(self) -> None:
        if self.contains_run():
            raise InputError(
                "run-exists",
                "{path} already contains a run. Continue it with --resume, or set --out to a new directory.",
                path=self.path,
            )
        ignored_names = (_LOCK_FILE_NAME, PARTIAL_FILE_PREFIX + self.config_path.name, *_OS_METADATA_FILE_NAMES)
        if self.path.is_file() or any(entry.name not in ignored_names for entry in self.path.glob("*")):
            raise InputError(
                "directory-not-empty",
                "{path} exists and is not an empty directory. Set --out to a new directory.",
                path=self.path,
            )

    def delete_run_files(self, *, remove_directory: bool) -> None:
        """Delete the files that the engine wrote. The user's files, including edited drafts, remain.

        Args:
            remove_directory: Whether to remove the directory too, if it is then empty.
        """
        shutil.rmtree(self.cache_directory, ignore_errors=True)
        state_paths = (
            self.checkpoint_path,
            self.previous_checkpoint_path,
            self.corrupt_checkpoint_path,
            self.model_path,
        )
        record_paths = (
            self.config_path,
            self.plan_path,
            self.dataset_report_path,
            self.lineage_path,
            self.result_path,
            self.events_path,
            self.log_path,
        )
        derived_paths = (
            self.preview_path,
            self.report_path,
            self.named_report_path,
            self.queue_path,
            *(self.get_scores_path(kind) for kind in SCORE_KINDS),
            self.outdated_cross_validation_path,
        )
        temporary_paths = (*self.path.glob(f"{PARTIAL_FILE_PREFIX}*"), self.stop_file_path, self.path / _LOCK_FILE_NAME)
        for path in (*state_paths, *record_paths, *derived_paths, *temporary_paths):
            path.unlink(missing_ok=True)
        OutputManifest().delete_unedited_outputs(self.drafts_directory)
        if remove_directory:
            with suppress(OSError):
                self.path.rmdir()


def resolve_model_path(source: Path) -> Path:
    """Return the model file of `source`, which is either a run directory or that file itself."""
    return source / MODEL_FILE_NAME if source.is_dir() else source
