"""Execution of benchmarks as subprocesses, with logs that let a restart skip the completed ones."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

_RESULT_LINE_PREFIX = "=="


def run_benchmarks(
    commands: Sequence[str], data_directory: Path, output_directory: Path, worker_count: int = 1
) -> None:
    """Run each benchmark that has no completed log, and print the results of all. A failure does not stop the others.

    Args:
        commands: For each benchmark, its module name and arguments, separated by spaces.
        data_directory: The directory that contains the datasets.
        output_directory: The directory for each benchmark's log and output directory.
        worker_count: The number of concurrent benchmarks. If it exceeds 1, each is limited to one thread.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    run_benchmark = partial(
        _run_benchmark,
        data_directory=data_directory,
        output_directory=output_directory,
        is_single_threaded=worker_count > 1,
    )
    with ThreadPoolExecutor(worker_count) as pool:
        for command, result_lines in zip(commands, pool.map(run_benchmark, commands), strict=True):
            print(command, *result_lines, sep="\n  ", flush=True)


def _run_benchmark(command: str, data_directory: Path, output_directory: Path, is_single_threaded: bool) -> list[str]:
    """Run one benchmark unless its log is complete, and return its result lines."""
    run_name = command
    environment = dict(os.environ)
    if is_single_threaded:
        run_name += " one thread"
        environment["OMP_NUM_THREADS"] = "1"
    run_directory = output_directory / re.sub(r"\W+", "-", run_name)
    log_path = run_directory.with_suffix(".log")
    if not log_path.exists():
        module_name, *arguments = command.split()
        arguments += ["--data", str(data_directory), "--out", str(run_directory)]
        partial_log_path = run_directory.with_suffix(".unfinished")
        with partial_log_path.open("wb") as log_file:
            process = subprocess.run(
                [sys.executable, "-m", f"benchmarks.{module_name}", *arguments],
                stdout=log_file,
                stderr=subprocess.STDOUT,
                env=environment,
            )
        if process.returncode:
            return [f"Not finished: see {partial_log_path}"]
        partial_log_path.replace(log_path)
    log_lines = log_path.read_text(encoding="utf-8", errors="replace").splitlines()
    return [line for line in log_lines if line.startswith(_RESULT_LINE_PREFIX)]
