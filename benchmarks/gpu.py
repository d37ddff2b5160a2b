"""Run every GPU benchmark, in order of priority. After an interruption, a restart skips the completed runs.

It requires the `test` and `peers` extras and, when offline, both pretrained weights in the Hugging Face cache.
"""

import subprocess
import sys
from argparse import ArgumentParser
from itertools import product
from pathlib import Path

from benchmarks.public_data import add_data_option
from benchmarks.runner import run_benchmarks

_REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
_SEEDS = 1, 2, 3
_PATIENT_COUNTS = 7, 3, 1
_CUDA_GRAPHS_OPTION = "--set cuda_graphs=true"
# The results of these stages depend on the speed, so their runs do not share the GPU.
_TIMED_STAGES = "step", "auto", "nnunet", "paper"
# This pytest keyword occurs in the name of every test of CUDA graphs.
_CUDA_GRAPH_TEST_KEYWORD = "replayed"


def create_commands_by_stage(*, use_cuda_graphs: bool) -> dict[str, list[str]]:
    """List the benchmark commands of each stage.

    Args:
        use_cuda_graphs: Whether the `paper` recipe uses CUDA graphs, and `auto` is measured with and without them.

    Returns:
        The commands for `run_benchmarks`, by stage name, in order of priority.
    """

    def create_auto_command(patient_count: int, minutes: float, seed: int) -> str:
        return f"accuracy acdc --device cuda --patients {patient_count} --minutes {minutes} --seed {seed}"

    def create_paper_command(dataset_name: str, patient_count: int) -> str:
        command = f"accuracy {dataset_name} --device cuda --patients {patient_count} --validation --recipe paper"
        return f"{command} {_CUDA_GRAPHS_OPTION}" if use_cuda_graphs else command

    def create_ablation_commands(dataset_name: str) -> list[str]:
        """Cover the seven combinations in which at least one component is disabled."""
        return [
            f"{create_paper_command(dataset_name, 7)} --set aux_decoders={aux_decoders} teacher={teacher} vit={vit}"
            for aux_decoders, teacher, vit in product(("false", "true"), repeat=3)
            if "false" in (aux_decoders, teacher, vit)
        ]

    first_seed, *remaining_seeds = _SEEDS
    step_command = "step_speed --device cuda"
    auto_commands = [create_auto_command(patient_count, 2, first_seed) for patient_count in _PATIENT_COUNTS]
    if use_cuda_graphs:
        step_command += " --graphs"
        auto_commands.append(f"{create_auto_command(7, 2, first_seed)} {_CUDA_GRAPHS_OPTION}")
    for seed in remaining_seeds:
        auto_commands += [create_auto_command(patient_count, 2, seed) for patient_count in _PATIENT_COUNTS]
    return {
        "step": [step_command],
        "auto": [*auto_commands, "accuracy promise12_lowres --device cuda --minutes 2"],
        "nnunet": ["nnunet --minutes 8", create_auto_command(7, 1.6, first_seed)],
        "paper": [create_paper_command("acdc", patient_count) for patient_count in (7, 3)],
        "table3": create_ablation_commands("acdc"),
        "promise": [create_paper_command("promise12_lowres", patient_count) for patient_count in (7, 4)],
        "table4": create_ablation_commands("promise12_lowres"),
    }


def run_cuda_tests(keyword_expression: str, output_directory: Path) -> bool:
    """Run a subset of the tests marked `cuda`, unless it has passed before.

    Args:
        keyword_expression: The value of pytest's `-k` option.
        output_directory: The directory for the marker file that records a pass.

    Returns:
        Whether the tests have passed.
    """
    marker_path = output_directory / f"tests {keyword_expression}.passed"
    if not marker_path.exists():
        pytest_arguments = ["-m", "cuda", "-k", keyword_expression, "--numprocesses=0", "Testing/engine"]
        if subprocess.run([sys.executable, "-m", "pytest", *pytest_arguments], cwd=_REPOSITORY_ROOT).returncode:
            return False
        output_directory.mkdir(parents=True, exist_ok=True)
        marker_path.touch()
    return True


def main() -> None:
    """Run the CUDA tests, then the stages that the command line selects."""
    stage_names = list(create_commands_by_stage(use_cuda_graphs=False))
    parser = ArgumentParser(description=__doc__)
    add_data_option(parser)
    parser.add_argument("--out", type=Path, required=True, help="the output directory")
    parser.add_argument(
        "--only", nargs="+", choices=stage_names, default=stage_names, help="the stages to run after the tests"
    )
    parser.add_argument("--at-once", type=int, default=4, help="the number of concurrent runs in untimed stages")
    arguments = parser.parse_args()
    if subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
        raise SystemExit("There is no NVIDIA GPU that torch can use.")
    if not run_cuda_tests(f"not {_CUDA_GRAPH_TEST_KEYWORD}", arguments.out):
        print("A CUDA test failed. The results are unreliable until that failure is explained.", flush=True)
    use_cuda_graphs = run_cuda_tests(_CUDA_GRAPH_TEST_KEYWORD, arguments.out)
    if not use_cuda_graphs:
        print("A test of CUDA graphs failed, so no run uses them.", flush=True)
    for stage_name, commands in create_commands_by_stage(use_cuda_graphs=use_cuda_graphs).items():
        if stage_name in arguments.only:
            worker_count = 1 if stage_name in _TIMED_STAGES else arguments.at_once
            run_benchmarks(commands, arguments.data, arguments.out, worker_count)


if __name__ == "__main__":
    main()
