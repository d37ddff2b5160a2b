"""Measure active learning: the quality of the review ranking, and the gain from one annotation round.

Two training runs execute concurrently, on one thread each. Runs that are complete in the output directory are reused.
"""

import os
import random
import subprocess
import sys
import time
from argparse import ArgumentParser
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import SimpleITK as sitk
from scipy.stats import spearmanr

from benchmarks.accuracy import print_scores
from benchmarks.public_data import (
    add_data_option,
    describe_platform,
    find_label_path,
    list_split_scans,
    write_dataset_yaml,
)
from dcclnet_core import api
from dcclnet_core.schemas.filenames import get_stem
from dcclnet_core.storage.run_directory import RunDirectory

_TRAINING_MINUTES = 3
_ADDED_PATIENT_COUNT = 3
_WORKER_COUNT = 2


@dataclass(frozen=True)
class RunSpecification:
    """Specifies one training run of the benchmark.

    Attributes:
        name: The name of the run directory.
        labeled_patient_count: The number of labeled patients, taken from the start of the training split.
        dataset_name: A key of `CLASSES_BY_DATASET`.
        minutes: The time budget.
        extra_labeled_patients: Additional patients whose labels are used.
        outlier_count: The number of out-of-distribution scans that are added as unlabeled scans.
        train_options: Additional arguments of the `train` command.
    """

    name: str
    labeled_patient_count: int
    dataset_name: str = "acdc"
    minutes: float = _TRAINING_MINUTES
    extra_labeled_patients: Sequence[str] = ()
    outlier_count: int = 0
    train_options: Sequence[str] = ()


class ActiveLearningBenchmark:
    """Trains the runs of each table, and prints its results.

    Args:
        data_directory: The directory that contains the datasets.
        output_directory: The directory for runs and predictions.
        split: The split on which an annotation round is scored: `test` or `val`.
    """

    def __init__(self, data_directory: Path, output_directory: Path, split: str) -> None:
        self._data_directory = data_directory
        self._output_directory = output_directory.resolve()
        self._split = split

    def measure_ranking(self) -> None:
        """Print the correlation of the review queue's expected errors and ranks with the drafts' true errors."""
        minutes_by_dataset = {
            "acdc": _TRAINING_MINUTES,
            "promise12_lowres": _TRAINING_MINUTES / 2,
            "hippocampus": _TRAINING_MINUTES / 2,
        }
        self._train_runs(
            [RunSpecification(name, 3, name, minutes, outlier_count=3) for name, minutes in minutes_by_dataset.items()]
        )
        for dataset_name in minutes_by_dataset:
            self._print_ranking_quality(dataset_name)

    def measure_round(self) -> None:
        """Print the scores after labeling more patients: from the queue or at random, with or without a warm start."""
        baseline_run = RunSpecification("two", 2)
        first_round = [baseline_run, RunSpecification("two-without-rv", 2, train_options=("--segments", "1=ignore"))]
        self._train_runs(first_round)

        review_queue = api.review(self._output_directory / baseline_run.name)
        ranked_patients = list(dict.fromkeys(entry.patient for entry in review_queue.entries))
        queue_run = RunSpecification("queue", 2, extra_labeled_patients=ranked_patients[:_ADDED_PATIENT_COUNT])
        short_run = replace(queue_run, name="short", minutes=_TRAINING_MINUTES / 3)
        second_round = [queue_run]
        for seed in (1, 2, 3):
            random_patients = random.Random(seed).sample(sorted(ranked_patients), _ADDED_PATIENT_COUNT)
            second_round.append(RunSpecification(f"random{seed}", 2, extra_labeled_patients=random_patients))
        for parent_run in first_round:
            warm_start_options = ("--from", str(self._output_directory / parent_run.name))
            second_round.append(replace(short_run, name=f"from-{parent_run.name}", train_options=warm_start_options))
        second_round.append(short_run)
        self._train_runs(second_round)

        scan_paths = [scan_path for _, scan_path in list_split_scans(self._data_directory / "acdc", self._split)]
        for run in (baseline_run, *second_round):
            prediction_directory = self._output_directory / f"{run.name}-{self._split}"
            predictions = api.segment(self._output_directory / run.name, scan_paths, out=prediction_directory)
            print_scores(" ".join((run.name, *run.extra_labeled_patients)), predictions)

    def _print_ranking_quality(self, dataset_name: str) -> None:
        # The labels of the unlabeled scans are read only here, to score a finished queue.
        training_scans = list_split_scans(self._data_directory / dataset_name, "train")
        label_paths = {get_stem(scan_path): find_label_path(scan_path) for _, scan_path in training_scans}
        start_time = time.perf_counter()
        review_queue = api.review(self._output_directory / dataset_name)
        elapsed_seconds = time.perf_counter() - start_time
        assert review_queue.folder

        true_errors = []
        expected_errors = []
        outlier_ranks = []
        for rank, entry in enumerate(review_queue.entries, 1):
            if label_path := label_paths.get(entry.name.rpartition("/")[2]):
                true_errors.append(1 - api.evaluate(review_queue.folder / entry.draft, label_path).mean.dice)
                expected_errors.append(entry.expected_error or 0)
            else:
                outlier_ranks.append(f"{rank} ({entry.expected_error:.2f})")
        error_correlation = spearmanr(expected_errors, true_errors)[0]
        rank_correlation = spearmanr(range(len(true_errors), 0, -1), true_errors)[0]
        print(
            f"== {dataset_name}: {len(true_errors)} scans in {elapsed_seconds:.0f} s; "
            f"Spearman {error_correlation:.2f}, and {rank_correlation:.2f} by rank; "
            f"mean error {fmean(true_errors):.3f}, and {fmean(expected_errors):.3f} expected; "
            f"ranks of the out-of-distribution scans: {', '.join(outlier_ranks)}",
            flush=True,
        )

    def _train_runs(self, runs: Sequence[RunSpecification]) -> None:
        with ThreadPoolExecutor(_WORKER_COUNT) as pool:
            list(pool.map(self._train_run, runs))

    def _train_run(self, run: RunSpecification) -> None:
        run_path = self._output_directory / run.name
        if RunDirectory(run_path).result_path.exists():
            return
        dataset_path = write_dataset_yaml(
            self._output_directory / f"{run.name}-data" / "dataset.yaml",
            self._data_directory / run.dataset_name,
            run.labeled_patient_count,
            extra_labeled_patients=run.extra_labeled_patients,
            outlier_count=run.outlier_count,
        )
        arguments = [str(dataset_path), "--out", str(run_path), "--minutes", str(run.minutes), *run.train_options]
        subprocess.run(
            [sys.executable, "-m", "dcclnet_core.train", *arguments],
            check=True,
            stdout=subprocess.DEVNULL,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
        )


_METHOD_BY_TABLE = {"ranking": ActiveLearningBenchmark.measure_ranking, "round": ActiveLearningBenchmark.measure_round}


def main() -> None:
    """Measure the tables that the command line selects."""
    parser = ArgumentParser(description=__doc__)
    add_data_option(parser)
    parser.add_argument("tables", nargs="+", choices=_METHOD_BY_TABLE)
    parser.add_argument("--out", type=Path, required=True, help="the output directory")
    parser.add_argument(
        "--score", choices=("test", "val"), default="test", help="the split to score; use val to compare settings"
    )
    arguments = parser.parse_args()
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    print(describe_platform(), flush=True)
    benchmark = ActiveLearningBenchmark(arguments.data, arguments.out, arguments.score)
    for table in arguments.tables:
        _METHOD_BY_TABLE[table](benchmark)


if __name__ == "__main__":
    main()
