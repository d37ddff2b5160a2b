"""The models available for segmentation: those of training runs, and imported model files."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dcclnet_core.errors import InputError
from dcclnet_core.schemas.label_classes import LabelClass
from dcclnet_core.storage.model_metadata import read_model_metadata
from dcclnet_core.utils.atomic_io import copy_file_atomically, find_unused_path
from dcclnet_core.utils.codec import decode
from dcclnet_core.utils.formatting import format_truncated_list
from DCCLNetSlicerLib.app.workspace import Workspace
from DCCLNetSlicerLib.logic.run_store import RunState, RunStore

MODEL_EXTENSION = ".safetensors"


@dataclass(frozen=True)
class ModelEntry:
    """A model file, with the name under which it is listed."""

    path: Path
    display_name: str
    modified_time_ns: int
    is_imported: bool


class ModelStore:
    """Lists the workspace's models in `entries`, newest first."""

    def __init__(self, workspace: Workspace, run_store: RunStore) -> None:
        self.entries: list[ModelEntry] = []
        self._workspace = workspace
        self._run_store = run_store

    def refresh(self) -> None:
        """Update `entries`, reading metadata only from new or modified files."""
        models_directory = self._workspace.models_directory
        names_by_path = {
            run.model_path: run.display_name for run in self._run_store.entries if run.state is not RunState.RUNNING
        }
        names_by_path |= {path: path.stem for path in models_directory.glob(f"[!.]*{MODEL_EXTENSION}")}
        cached_entries = {(entry.path, entry.modified_time_ns): entry for entry in self.entries}
        entries = []
        for path, name in names_by_path.items():
            with suppress(OSError):  # a run may have ended without a model
                modified_time_ns = path.stat().st_mtime_ns
                entry = cached_entries.get((path, modified_time_ns))
                if entry is None:
                    is_imported = path.parent == models_directory
                    entry = ModelEntry(path, _format_display_name(path, name), modified_time_ns, is_imported)
                entries.append(entry)
        self.entries = sorted(entries, key=lambda entry: -entry.modified_time_ns)

    def import_model(self, source_path: Path) -> Path:
        """Copy the model at `source_path` into the workspace and return the copy's path.

        Raises:
            InputError: The file is not a DCCLNet model.
        """
        read_model_metadata(source_path)
        stem = source_path.stem.lstrip(".")
        target_path = find_unused_path(
            self._workspace.models_directory / f"{stem}{MODEL_EXTENSION}",
            lambda number: f"{stem} ({number}){MODEL_EXTENSION}",
        )
        self._workspace.create_root_directory()
        copy_file_atomically(source_path, target_path)
        return target_path


def require_model(model: ModelEntry | None) -> ModelEntry:
    """Return `model`, or raise `InputError` if it is None."""
    if model is None:
        raise InputError("no-model", "There is no model yet. Train one, or import one.")
    return model


def _format_display_name(path: Path, name: str) -> str:
    try:
        metadata = read_model_metadata(path)
        class_names = [decode(LabelClass, record).display_name for record in metadata["classes"]]
        training = metadata["training"]
    except (InputError, LookupError, TypeError):
        return f"{name} (cannot be read)"
    if training.get("undertrained"):
        name += " (undertrained)"
    elif not training.get("finished"):
        name += " (unfinished)"
    return f"{name}: {format_truncated_list(class_names, max_count=3)}"
