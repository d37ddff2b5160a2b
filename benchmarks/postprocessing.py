"""Validation Dice with and without hard negatives, under each rule for removing connected components.

A model that is in the output directory already is not trained again.
"""

import math
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage

from benchmarks.public_data import (
    add_data_option,
    describe_platform,
    find_label_path,
    list_modality_files,
    list_split_scans,
    write_dataset_yaml,
)
from dcclnet_core import api
from dcclnet_core.inference.model_file import load_model
from dcclnet_core.inference.segmenter import Segmenter
from dcclnet_core.io.label_reader import read_labels
from dcclnet_core.metrics import compute_dice_from_counts, count_overlap_voxels
from dcclnet_core.preprocessing.pipeline import PreprocessedScan
from dcclnet_core.schemas.cases import ScanSource
from dcclnet_core.utils.formatting import format_table

_STEP_COUNT = 2000
_ROWS = (
    *(("acdc", 7), ("acdc", 3), ("chaos_t2", 3), ("glioma", 5)),
    *(("hippocampus", 7), ("left_atrium", 4), ("promise12_lowres", 7), ("sarcoma_ct", 7)),
)
_RULES = "none", "size", "confidence"


def train_and_score(
    data_directory: Path, output_directory: Path, row: tuple[str, int], use_hard_negatives: bool, seed: int
) -> list[float]:
    """Train on the dataset and patient count in `row`, and return the mean validation Dice under each of `_RULES`."""
    torch.set_num_threads(1)
    dataset, patient_count = row
    directory = output_directory / f"{dataset}{patient_count}-{'on' if use_hard_negatives else 'off'}_{seed}"
    if not (directory / "run" / "result.json").exists():
        dataset_path = write_dataset_yaml(directory / "dataset.yaml", data_directory / dataset, patient_count)
        api.train(
            dataset_path,
            out=directory / "run",
            steps=_STEP_COUNT,
            seed=seed,
            device="cpu",
            settings={"hard_negatives": use_hard_negatives},
            missing_structures="absent",
            empty_slices="complete",
        )
    segmenter = Segmenter(load_model(directory / "run"), "cpu")
    return np.mean(
        [score_scan(segmenter, path) for _, path in list_split_scans(data_directory / dataset, "val")], axis=0
    ).tolist()


def score_scan(segmenter: Segmenter, path: Path) -> list[float]:
    """Return the Dice of `segmenter` on the scan at `path` under each of `_RULES`."""
    model = segmenter.model
    image_path, *extra_paths = list_modality_files(path)
    preprocessed_scan = PreprocessedScan(
        segmenter.read_scan(ScanSource(image_path, extra_modality_paths=tuple(extra_paths))), model.preprocessing
    )
    reference = preprocessed_scan.orientation.apply(read_labels(find_label_path(path)).to_class_indices(model.classes))
    raw, confidence = segmenter.inferer.predict_labels(
        segmenter.network, preprocessed_scan.slice_source, preprocessed_scan.shape[1:]
    )
    by_size, by_confidence = raw.copy(), raw.copy()
    voxel_volume = math.prod(preprocessed_scan.spacing)
    for class_index, volume in enumerate(model.inference_config.min_component_volumes):
        if volume is not None:
            remove_by_size(by_size, class_index, volume / voxel_volume)
    model.inference_config.postprocessing.apply(by_confidence, confidence, voxel_volume)
    counts = (count_overlap_voxels(labels, reference, len(model.classes)) for labels in (raw, by_size, by_confidence))
    return [
        float(np.mean([dice for dice in compute_dice_from_counts(overlap_counts) if dice is not None]))
        for overlap_counts in counts
    ]


def remove_by_size(labels: NDArray[np.uint8], class_index: int, min_voxel_count: float) -> None:
    """Remove components under `min_voxel_count` from `labels` in place, except the largest.

    This is the conventional rule, which also deletes a true second lesion. `class_index` 0 is the union of all classes.
    """
    components, _ = ndimage.label(labels == class_index if class_index else labels)
    sizes = np.bincount(components[components > 0], minlength=1)
    labels[(components > 0) & (sizes < min(min_voxel_count, sizes.max()))[components]] = 0


def main() -> None:
    """Train all models and print the table."""
    parser = ArgumentParser(description=__doc__)
    add_data_option(parser)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument(
        "--at-once", type=int, default=2, help="train this many models concurrently, on one thread each"
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[1], help="the table has the mean over these")
    options = parser.parse_args()
    print(describe_platform(), flush=True)
    with ProcessPoolExecutor(options.at_once, get_context("spawn")) as pool:
        futures = {
            (row, use_hard_negatives, seed): pool.submit(
                train_and_score, options.data, options.out, row, use_hard_negatives, seed
            )
            for seed, row, use_hard_negatives in product(options.seeds, _ROWS, (False, True))
        }
        rows = []
        for row, use_hard_negatives in product(_ROWS, (False, True)):
            means = np.mean([futures[row, use_hard_negatives, seed].result() for seed in options.seeds], axis=0)
            rows.append((*map(str, row), "on" if use_hard_negatives else "off", *(f"{dice:.4f}" for dice in means)))
    print(format_table(("Data", "Patients", "Hard negatives", *_RULES), rows))


if __name__ == "__main__":
    main()
