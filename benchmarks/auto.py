"""Measure the accuracy tables of the default recipe. Runs that are complete in the output directory are skipped."""

from argparse import ArgumentParser
from pathlib import Path

from benchmarks.public_data import add_data_option
from benchmarks.runner import run_benchmarks

_SEEDS = 1, 2, 3
_ACDC_VALIDATION_RUN = "acdc --score val --minutes 1.5"
_SEMI_SUPERVISED_RUNS = (
    f"{_ACDC_VALIDATION_RUN} --patients 3",
    *(f"{name} --score val --minutes 0.6 --patients 3" for name in ("promise12_lowres", "hippocampus", "sarcoma_ct")),
)
_ABLATION_BASELINE_RUN = "hippocampus --score val --minutes 0.6 --patients 1"
_ABLATION_SETTINGS = (
    "teacher=false",
    "teacher_labels=false",
    "aux_decoders=true",
    "vit=true",
    "encoder_weights=random",
    "widths=16,32,64,128,256",
    "optimizer=adamw",
    "average_weights=false",
)
_SPATIAL_DIMS_RUNS = [
    f"{dataset} --patients {patient_count} --score val --steps 2000 --seed 1 --empty-slices complete"
    for dataset, patient_count in (
        ("glioma", 5),
        ("left_atrium", 4),
        ("chaos_t2", 3),
        ("hippocampus", 7),
        ("promise12_lowres", 7),
        ("sarcoma_ct", 7),
    )
]
# Each run is given as the arguments of `benchmarks.accuracy`.
RUNS_BY_TABLE = {
    "three-minutes": [f"acdc --minutes 3 --seed {seed}" for seed in _SEEDS],
    "others": [
        "acdc --minutes 20",
        *(f"acdc --minutes 10 --patients {patient_count}" for patient_count in (3, 1)),
        "promise12_lowres --minutes 10",
        "hippocampus --minutes 2",
    ],
    "unlabelled": [
        *(f"{_ACDC_VALIDATION_RUN} --patients 1{option}" for option in (" --labeled-only", "")),
        *(f"{run}{option}" for run in _SEMI_SUPERVISED_RUNS for option in (" --labeled-only", "", " --outliers 3")),
    ],
    "partly-drawn": [f"acdc --score val --steps 1000 --slice-stride {slice_stride}" for slice_stride in (1, 3)],
    "drift": [f"promise12_lowres --score val --patients 3 --steps 3000{option}" for option in ("", " --labeled-only")],
    "spatial-dims": [f"{run} --set spatial_dims={count}" for run in _SPATIAL_DIMS_RUNS for count in (3, 2)],
    "ablation": [
        _ABLATION_BASELINE_RUN,
        *(f"{_ABLATION_BASELINE_RUN} --set {setting}" for setting in _ABLATION_SETTINGS),
    ],
}


def main() -> None:
    """Run the tables that the command line selects, and print their results."""
    parser = ArgumentParser(description=__doc__)
    add_data_option(parser)
    parser.add_argument("tables", nargs="+", choices=RUNS_BY_TABLE)
    parser.add_argument("--out", type=Path, required=True, help="the output directory")
    parser.add_argument("--at-once", type=int, default=1, help="the number of concurrent runs, on one thread each")
    arguments = parser.parse_args()
    unique_runs = dict.fromkeys(run for table in arguments.tables for run in RUNS_BY_TABLE[table])
    run_benchmarks([f"accuracy {run}" for run in unique_runs], arguments.data, arguments.out, arguments.at_once)


if __name__ == "__main__":
    main()
