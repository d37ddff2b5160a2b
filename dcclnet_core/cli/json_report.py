"""Output of the `--json` option."""

import json
from pathlib import Path
from typing import Any

from dcclnet_core.errors import InputError
from dcclnet_core.storage.run_directory import RunDirectory
from dcclnet_core.utils.atomic_io import write_json


def write_json_report(path: Path, report: dict[str, Any]) -> None:
    """Write a report, overwriting only an empty file or a report with the same top-level keys.

    Args:
        path: The output file.
        report: The JSON-serializable report.

    Raises:
        InputError: `path` has other content, or is reserved by the run directory that contains it.
    """
    run_directory = RunDirectory(path.parent)
    reserved_paths = (
        run_directory.plan_path,
        run_directory.result_path,
        run_directory.lineage_path,
        run_directory.queue_path,
    )
    is_reserved = run_directory.contains_run() and path in reserved_paths
    if is_reserved or (path.is_file() and path.stat().st_size and _read_top_level_keys(path) != report.keys()):
        raise InputError(
            "output-exists",
            "{path} is in use by a file other than this report. Specify another path for --json.",
            path=path,
        )
    write_json(path, report)


def _read_top_level_keys(path: Path) -> set[str]:
    try:
        return set(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        return set()
