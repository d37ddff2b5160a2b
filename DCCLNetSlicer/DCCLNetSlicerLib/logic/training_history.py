"""Accumulate a training run's events into its phase, progress and learning curves."""

from dataclasses import dataclass, field
from typing import Any

Curve = list[tuple[float, float]]
"""A list of (progress, value) points, with progress from 0 to 1."""


@dataclass
class TrainingHistory:
    """The state of a run, as reconstructed from its events."""

    phase: str = "starting"
    """`starting`, or the kind of the last event that began a phase."""
    progress: float = 0.0
    estimated_end_time: float | None = None
    """The expected end of training, in seconds since the epoch."""
    loss_curve: Curve = field(default_factory=list)
    dice_curve: Curve = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    final_event: dict[str, Any] | None = None
    _progress_at_checkpoint: dict[int, float] = field(default_factory=dict)

    def reset_phase(self) -> None:
        """Return to the `starting` phase for a new process. The curves are kept."""
        self.phase = "starting"
        self.estimated_end_time = None
        self.final_event = None

    def add_event(self, event: dict[str, Any]) -> None:
        """Update the state with the run's next `event`."""
        kind = event["kind"]
        if kind == "reading":
            self.reset_phase()
        if kind in ("reading", "plan", "progress", "saving", "scoring"):
            self.phase = kind
        if kind == "progress":
            self.progress = event["progress"]
            self.estimated_end_time = event["time"] + event["seconds_left"]
            self.loss_curve.append((self.progress, event["losses"]["total"]))
        elif kind == "validation":
            self.dice_curve.append((self.progress, event["dice"]))
        elif kind == "checkpoint":
            self._progress_at_checkpoint[event["step"]] = event["progress"]
        elif kind == "resumed":
            self._truncate_curves(self._progress_at_checkpoint.get(event["step"], self.progress))
        elif kind == "plan" and not self._progress_at_checkpoint:
            self._truncate_curves(0.0)
        elif kind == "warning":
            self.warnings.append(event["message"])
        elif kind in ("stopped", "finished"):
            self.final_event = event

    def _truncate_curves(self, progress: float) -> None:
        """Discard the points after `progress`, since a resumed run repeats the steps after its last checkpoint."""
        self.progress = progress
        self.loss_curve = [point for point in self.loss_curve if point[0] <= progress]
        self.dice_curve = [point for point in self.dice_curve if point[0] <= progress]
