"""The result of a training run (`result.json`), and its text summary."""

from dataclasses import dataclass
from pathlib import Path

from dcclnet_core.schemas.scan_usage import ScanUsage
from dcclnet_core.storage.evaluation_summary import EvaluationSummary
from dcclnet_core.storage.run_directory import RunDirectory
from dcclnet_core.utils.codec import decode, encode, stored_keys


@stored_keys(
    "model",
    "finished",
    "steps",
    "validation_dice",
    "training_dice",
    "undertrained",
    "usage",
    elapsed_seconds="seconds",
    selected_step="kept_step",
)
@dataclass(frozen=True)
class TrainingResult:
    """The outcome of a finished or stopped training run."""

    model: Path
    """The path of the exported model. It is not stored, because the run directory may move."""
    finished: bool
    """False if the run was stopped. It can then be resumed."""
    steps: int
    elapsed_seconds: float
    selected_step: int
    """The step whose weights were exported: the one with the best validation Dice, or else the last."""
    validation_dice: float | None
    training_dice: dict[str, float | None]
    """The Dice on training slices, by class name. It shows whether the model has converged, not its accuracy."""
    undertrained: bool
    usage: ScanUsage | None = None

    def save(self, run: RunDirectory) -> None:
        """Write the result into `run`."""
        run.write_record(run.result_path, {key: value for key, value in encode(self).items() if key != "model"})

    @classmethod
    def load(cls, run: RunDirectory) -> "TrainingResult":
        """Return the result stored in `run`. Raise `InputError` if it is corrupt or has a newer format."""
        with run.open_record(run.result_path) as stored:
            return decode(cls, stored | {"model": run.model_path})

    def __str__(self) -> str:
        status = "Finished" if self.finished else "Stopped"
        lines = [f"{status} after {self.steps} steps in {format_duration(self.elapsed_seconds)}."]
        if self.usage:
            lines.append(str(self.usage))
        if self.validation_dice is None:
            lines.append("No validation was run, so the last weights are kept.")
        else:
            dice = f"{self.validation_dice:.3f} (measured during training)"
            lines.append(f"Kept step {self.selected_step}, with the best validation Dice: {dice}.")
        if self.undertrained:
            scores = ", ".join(f"{name} {dice or 0:.2f}" for name, dice in self.training_dice.items())
            lines.append(
                f"Warning: the model is undertrained. It cannot segment its own labeled scans (Dice: {scores}). "
                "Train for longer, and check the labels."
            )
        run = RunDirectory(self.model.parent)
        if evaluation_summary := EvaluationSummary.load_preferred(run):
            lines.append(evaluation_summary.summary)
        elif self.finished:
            lines.append(
                f'Its accuracy is unknown. To measure it: python -m dcclnet_core.assess "{run.path}" --cross-validate'
            )
        if run.report_path.exists():
            lines.append(f"Report: {run.report_path}")
        lines.append(f"Model: {self.model}")
        if not self.finished:
            lines.append(f'To continue: python -m dcclnet_core.train --resume "{self.model.parent}"')
        return "\n".join(lines)


def format_duration(seconds: float) -> str:
    """Format `seconds` as `M:SS`, or as `H:MM:SS` from one hour."""
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"
