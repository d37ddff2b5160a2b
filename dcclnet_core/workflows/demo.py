"""Run the end-to-end demo: generate synthetic phantoms, then train, segment and evaluate."""

from dataclasses import dataclass
from pathlib import Path

from dcclnet_core.data.discovery.loader import StrPath, to_absolute_path
from dcclnet_core.data.synthetic import PHANTOM_CLASSES, write_phantom
from dcclnet_core.errors import InputError, translate_exceptions
from dcclnet_core.evaluation.evaluator import evaluate
from dcclnet_core.reporting.demo_figure import save_comparison_figure
from dcclnet_core.schemas.events import Event, EventCallback, ignore_event
from dcclnet_core.schemas.scores import Evaluation
from dcclnet_core.utils.atomic_io import find_unused_path
from dcclnet_core.workflows.segment import segment
from dcclnet_core.workflows.train import train

# Each phantom is generated from one of these seeds.
_LABELED_SEEDS = range(4)
_UNLABELED_SEEDS = range(4, 16)
_TEST_SEEDS = range(16, 20)
_STEP_COUNT = 160
# The encoder starts from random weights, so that the demo needs no download.
_SETTINGS = {"aux_decoders": True, "teacher": True, "encoder_weights": "random"}


@dataclass(frozen=True)
class DemoResult:
    """The result of `demo`."""

    folder: Path
    """The output directory."""
    picture: Path
    """The path of the comparison figure."""
    evaluation: Evaluation
    """The scores on the held-out phantoms."""

    def __str__(self) -> str:
        dice = f"Mean Dice on {len(_TEST_SEEDS)} phantoms that it did not train on: {self.evaluation.mean.dice:.3f}"
        return f"{self.evaluation}\n{dice}\nFigure: {self.picture}"


def demo(out: StrPath | None = None, *, device: str = "auto", on_event: EventCallback = ignore_event) -> DemoResult:
    """Train, segment and evaluate on synthetic phantoms.

    Args:
        out: A new or empty output directory. The default is `dcclnet-demo`, with a numeric suffix if that exists.
        device: `auto`, `cpu`, `cuda`, an indexed GPU such as `cuda:1`, or `mps`.
        on_event: Receives the events of training and segmentation.

    Returns:
        The output directory, the path of the comparison figure, and the scores on the held-out phantoms.

    Raises:
        InputError: `out` exists and is not an empty directory.
        EngineError: The disk is full, or memory is exhausted.
    """
    if out:
        output_directory = to_absolute_path(out)
    else:
        output_directory = find_unused_path(to_absolute_path("dcclnet-demo"), lambda number: f"dcclnet-demo-{number}")
    if output_directory.is_file() or any(output_directory.glob("*")):
        raise InputError(
            "directory-not-empty",
            "{path} exists and is not an empty directory. Set --out to a new directory.",
            path=output_directory,
        )
    scan_directory = output_directory / "scans"
    label_directory = output_directory / "labels"
    reference_directory = output_directory / "truth"
    prediction_directory = output_directory / "results"
    figure_path = output_directory / "demo.png"
    with translate_exceptions():
        on_event(Event("note", f"Making phantom scans in {output_directory}."))
        for seed in _LABELED_SEEDS:
            write_phantom(seed, scan_directory, label_directory)
        for seed in _UNLABELED_SEEDS:
            write_phantom(seed, scan_directory, None)
        test_paths = [write_phantom(seed, output_directory / "unseen", reference_directory) for seed in _TEST_SEEDS]

        result = train(
            scan_directory,
            labels=label_directory,
            out=output_directory / "run",
            steps=_STEP_COUNT,
            settings=_SETTINGS,
            device=device,
            on_event=on_event,
        )
        prediction_paths = segment(result.model, test_paths, out=prediction_directory, device=device, on_event=on_event)
        cases = [(path, reference_directory / f"{path.stem}.seg.nrrd", prediction_paths[path]) for path in test_paths]
        save_comparison_figure(figure_path, cases, PHANTOM_CLASSES)
    return DemoResult(output_directory, figure_path, evaluate(prediction_directory, reference_directory))
