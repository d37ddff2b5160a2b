"""Dataset findings and job events, which the engine reports to its callers."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from dcclnet_core.messages import attach_templates
from dcclnet_core.utils.codec import stored_keys

PROTOCOL_VERSION = 1


@stored_keys("code", "severity", "message", "case", "choices", other_cases="others")
@dataclass(frozen=True)
class Finding:
    """One result of a dataset check."""

    code: str
    """A stable identifier of the check's result."""
    severity: Literal["error", "warning", "note"]
    """An error blocks training."""
    message: str
    """The affected file, the cause and the remedy. It is a `Message` if it contains a path or a hint."""
    case: str | None = None
    """The name of the affected case, or None for the entire dataset."""
    choices: tuple[str, ...] = ()
    """The dataset options that would each resolve the finding, as `key=value`."""
    other_cases: tuple[str, ...] = ()
    """The names of further affected cases."""

    def __str__(self) -> str:
        return f"{self.severity.capitalize()}: {self.message}"


@dataclass(frozen=True)
class Event:
    """A notification from a running job, such as progress or a warning. `details` depends on `kind`."""

    kind: str
    message: str
    """The human-readable description. It is a `Message` if it contains a path or a hint that Slicer displays."""
    details: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """Return the record for `events.jsonl`, with the current time and with `details` as top-level keys."""
        header = {"version": PROTOCOL_VERSION, "time": round(time.time(), 2), "kind": self.kind}
        return attach_templates(header | {"message": self.message} | self.details)


EventCallback = Callable[[Event], None]


def ignore_event(event: Event) -> None:
    """Discard `event`. This is the callback for callers that need no progress."""
