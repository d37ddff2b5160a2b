"""The progress bar that is displayed when standard output is a terminal."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

from dcclnet_core.cli.console import print_event
from dcclnet_core.schemas.events import Event, EventCallback

if TYPE_CHECKING:
    from tqdm import tqdm

_BAR_FORMAT = "{percentage:3.0f}%|{bar}| {desc}"
_STAGE_END_EVENT_KINDS = "saving", "scoring", "finished", "stopped"


class _Progress(NamedTuple):
    stage_name: str
    completed_fraction: float
    status_text: str = ""
    replaces_message: bool = False
    """Whether the bar is displayed instead of the event's message."""


@contextmanager
def display_events() -> Iterator[EventCallback]:
    """Display events on standard output: with a progress bar on a terminal, otherwise as lines only.

    The bar is erased when the context exits, so results and errors must be printed after that.

    Yields:
        The callback to pass to an API function as `on_event`.
    """
    if sys.stdout is None or not sys.stdout.isatty():
        yield print_event
        return
    with closing(_ProgressBar()) as progress_bar:
        yield progress_bar.on_event


class _ProgressBar:
    """Displays the progress of the current stage on the last line, and prints event messages above it."""

    def __init__(self) -> None:
        self._bar: tqdm | None = None

    def on_event(self, event: Event) -> None:
        progress = _parse_progress(event)
        if self._bar is not None:
            self._bar.clear()
        if progress is None or not progress.replaces_message:
            print_event(event)
        if event.kind in _STAGE_END_EVENT_KINDS or (progress is not None and progress.completed_fraction >= 1):
            self.close()
        elif progress is not None:
            self._draw_progress(progress)
        elif self._bar is not None:
            self._bar.refresh()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _draw_progress(self, progress: _Progress) -> None:
        from tqdm import tqdm  # The import takes tens of milliseconds, which `--help` and piped output do not need.

        # tqdm's own size detection hides the bar on a pseudo-terminal that reports a size of 0.
        column_count, row_count = shutil.get_terminal_size()
        bar_format = f"{progress.stage_name} {_BAR_FORMAT}"
        if self._bar is None:
            self._bar = tqdm(
                total=1, file=sys.stdout, leave=False, ncols=column_count - 1, nrows=row_count, bar_format=bar_format
            )
        self._bar.ncols = column_count - 1
        self._bar.n = progress.completed_fraction
        self._bar.bar_format = bar_format
        self._bar.set_description_str(progress.status_text)


def _parse_progress(event: Event) -> _Progress | None:
    """Return the progress that `event` reports, or None if it reports none."""
    details = event.details
    if event.kind == "progress" and "step" in details:
        return _Progress("Training", details["progress"], _format_training_status(event), replaces_message=True)
    if event.kind in ("segmented", "question"):
        scan_number, scan_count = details["scan_number"], details["scan_count"]
        return _Progress("Segmenting", scan_number / scan_count, f"{scan_number}/{scan_count} scans")
    if event.kind in ("drafting", "drafted"):
        return _Progress("Drafting", details.get("progress", 0.0))
    if event.kind == "fold":
        return _Progress("Cross-validating", details["progress"])
    return None


def _format_training_status(event: Event) -> str:
    details = event.details
    remaining_time = timedelta(seconds=round(details["seconds_left"]))
    fields = [f"step {details['step']}", f"{remaining_time} left", f"loss {details['losses']['total']:.3f}"]
    if details["validation_dice"] is not None:
        fields.append(f"val Dice {details['validation_dice']:.3f}")
    return ", ".join(fields)
