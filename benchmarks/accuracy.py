"""Train on a public dataset with the `train` command, then segment its held-out volumes and score them.

Options that this script does not know, such as --recipe, --minutes and --set, are passed to `train`. If repeated,
it resumes a run with a budget of steps, and restarts a run with a budget of minutes.
"""

import subprocess
import sys
import time
from argparse import ArgumentParser
from dataclasses import replace
from pathlib import Path

from benchmarks.public_data import (
    CLASSES_BY_DATASET,
    add_data_option,
    describe_platform,
    find_label_path,
    list_modality_files,
    list_split_scans,
    write_dataset_yaml,
)
from dcclnet_core import api
from dcclnet_core.data.run_config_loader import load_run_config
from dcclnet_core.evaluation.evaluator import evaluate_pairs
from dcclnet_core.evaluation.pairing import EvaluationPair
from dcclnet_core.inference.model_file import load_model, save_model
from dcclnet_core.inference.tta import InferenceConfig
from dcclnet_core.schemas.scores import format_distance
from dcclnet_core.storage.run_directory import RunDirectory
from dcclnet_core.storage.training_result import TrainingResult
from dcclnet_core.utils.atomic_io import read_json_lines


def print_scores(title: str, results: dict[Path, Path]) -> None:
    """Evaluate `results`, the prediction path of each scan, and print the means under `title`."""
    pairs = [EvaluationPair(scan.name, result, find_label_path(scan)) for scan, result in results.items()]
    mm_scores, voxel_scores = (evaluate_pairs(pairs, [], use_voxel_units=in_voxels) for in_voxels in (False, True))
    by_class = " ".join(f"{class_mean.dice:.3f}" for class_mean in voxel_scores.class_means.values())
    hd95, asd = (
        f"{format_distance(getattr(voxel_scores.mean, key), 1)} ({format_distance(getattr(mm_scores.mean, key), 1)})"
        for key in ("hd95", "asd")
    )
    distances = f"HD95 {hd95}; ASD {asd}; {voxel_scores.mean.describe_counts()}"
    print(f"== {title}: Dice {voxel_scores.mean.dice:.4f} ({by_class}); {distances}", flush=True)


def main() -> None:
    """Train or resume the run, and print its scores."""
    parser = ArgumentParser(description=__doc__, allow_abbrev=False)
    add_data_option(parser)
    parser.add_argument("dataset", choices=CLASSES_BY_DATASET)
    parser.add_argument("--out", type=Path, required=True, help="a new directory")
    parser.add_argument("--patients", type=int, default=7, help="the number of labeled patients")
    parser.add_argument("--validation", action="store_true", help="keep the best weights on val, as the paper does")
    parser.add_argument("--outliers", type=int, default=0, help="add this many unlabeled scans of other anatomy")
    parser.add_argument("--slice-stride", type=int, default=1, help="keep the labels of every Nth slice only")
    parser.add_argument("--score", choices=("test", "val"), default="test", help="use val to compare settings")
    options, train_arguments = parser.parse_known_args()

    print(describe_platform(), flush=True)
    dataset_directory = options.data / options.dataset
    output_directory = options.out
    run = RunDirectory(output_directory / "run")
    arguments_path = output_directory / "arguments.txt"
    if run.is_locked() or (
        run.contains_run() and not (arguments_path.exists() and arguments_path.read_text() == ascii(sys.argv[1:]))
    ):
        raise SystemExit(f"{output_directory} contains a run that is in progress or has different arguments.")
    is_resumed = run.contains_run() and not load_run_config(run).recipe.minutes
    if not is_resumed:
        run.delete_run_files(remove_directory=True)
    dataset_path = write_dataset_yaml(
        output_directory / "dataset.yaml",
        dataset_directory,
        options.patients,
        include_validation=options.validation,
        outlier_count=options.outliers,
        slice_stride=options.slice_stride,
    )
    arguments_path.write_text(ascii(sys.argv[1:]))
    start_seconds = time.perf_counter()
    arguments = ["--resume", run.path] if is_resumed else [dataset_path, "--out", run.path, *train_arguments]
    subprocess.run([sys.executable, "-m", "dcclnet_core.train", *map(str, arguments)], check=True)
    if not run.result_path.exists():
        raise SystemExit("Training was stopped.")
    seconds = TrainingResult.load(run).elapsed_seconds if is_resumed else time.perf_counter() - start_seconds
    model = load_model(run.path)
    resumed_text = ", resumed," if is_resumed else ""
    print(f"== train took {seconds:.0f} s{resumed_text} for {model.training_metadata['steps']} steps", flush=True)
    for event in read_json_lines(run.events_path):
        if event["kind"] == "warning":  # such as a reduced batch size or a failed weights download
            print("==", event["message"])

    scans = [
        path for _, scan in list_split_scans(dataset_directory, options.score) for path in list_modality_files(scan)
    ]
    print_scores(options.score, api.segment(run.path, scans, out=output_directory / "results"))
    if model.inference_config != InferenceConfig():
        save_model(output_directory / "raw.safetensors", replace(model, inference_config=InferenceConfig()))
        print_scores(
            "without TTA or post-processing",
            api.segment(output_directory / "raw.safetensors", scans, out=output_directory / "raw"),
        )


if __name__ == "__main__":
    main()
