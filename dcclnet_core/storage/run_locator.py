"""Find the run directories of a project's rounds, which may have moved since they were recorded."""

from contextlib import suppress
from itertools import chain
from pathlib import Path, PureWindowsPath

from dcclnet_core.errors import InputError
from dcclnet_core.storage.project import Lineage, Project
from dcclnet_core.storage.run_directory import RunDirectory
from dcclnet_core.utils.codec import decode


def read_lineage(run: RunDirectory) -> Lineage | None:
    """Return the lineage of `run`, or None if it has no readable one, as before format 3."""
    with suppress(OSError, InputError), run.open_record(run.lineage_path) as stored:
        return decode(Lineage, stored)
    return None


def is_same_round(first: Lineage | None, second: Lineage | None) -> bool:
    """Return whether two lineages describe the same round.

    Held-out patients are not compared, because releasing a patient changes them in the project's record.

    Args:
        first: A lineage, or None if it is unknown.
        second: The lineage to compare it with, or None.

    Returns:
        False if either is None.
    """
    return (
        first is not None
        and second is not None
        and (first.run_directory, first.training_patients) == (second.run_directory, second.training_patients)
    )


def find_round_run(lineage: Lineage, reference_directory: Path) -> RunDirectory | None:
    """Find the run directory of a round, which may have been moved, renamed or copied.

    Args:
        lineage: The round's lineage.
        reference_directory: The nearest match to this directory is preferred, so that a copy finds its own rounds.

    Returns:
        The run directory, or None if there is no match.
    """
    parts = PureWindowsPath(lineage.run_directory).parts[1:]  # this class splits on both separators
    nearest_paths, *farther_path_lists = (
        [ancestor.joinpath(*parts[start:]) for start in range(len(parts))] for ancestor in reference_directory.parents
    )
    sibling_paths = sorted(reference_directory.parent.glob("*"))  # the run may have been renamed
    runs = map(RunDirectory, chain(nearest_paths, sibling_paths, *farther_path_lists, [Path(lineage.run_directory)]))
    return next((run for run in runs if is_same_round(read_lineage(run), lineage) and run.contains_run()), None)


def list_round_runs(project: Project) -> list[RunDirectory]:
    """Return the runs of `project` that still exist, oldest first."""
    runs = (find_round_run(lineage, project.path) for lineage in project.read_rounds())
    return [run for run in runs if run is not None]
