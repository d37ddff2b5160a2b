"""Line-by-line output of text and events to standard output."""

import os
import sys

from dcclnet_core.schemas.events import Event

_UNPRINTED_EVENT_KINDS = "checkpoint", "drafted"


def print_line(text: object) -> None:
    """Print and flush one line. After a write error, such as a closed pipe, all further output is discarded.

    Args:
        text: The object whose string form is printed.
    """
    try:
        print(text, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def print_event(event: Event) -> None:
    """Print an event's message, except for `checkpoint` and `drafted` events.

    Args:
        event: An event from an API function.
    """
    if event.kind not in _UNPRINTED_EVENT_KINDS:
        print_line(event.message)
