"""Parse pip's output into progress events."""

import re

from dcclnet_core.downloads.watchdog import create_download_progress_event
from dcclnet_core.schemas.events import Event

INSTALLING_EVENT_KIND = "installing"
"""The kind of the event after which pip modifies the environment and must not be interrupted."""
_PACKAGE_PATTERN = re.compile(r"\s*(?:Collecting|Downloading|Using cached|Processing) (?:\S*[/\\])?([\w.]+)")
_PROGRESS_PATTERN = re.compile(r"Progress (\d+) of (\d+)")


class PipOutputParser:
    """Parses the lines of one pip process in order, and tracks which package is being downloaded."""

    def __init__(self) -> None:
        self._package_name = "packages"

    def parse_line(self, line: str) -> Event | None:
        """Return the event that `line` reports, or None for any other output."""
        if match := _PROGRESS_PATTERN.match(line):
            return create_download_progress_event(self._package_name, int(match[1]), int(match[2]))
        if match := _PACKAGE_PATTERN.match(line):
            self._package_name = match[1]
            return Event("progress", f"Fetching {self._package_name}")
        if line.startswith("Installing collected packages"):
            return Event(INSTALLING_EVENT_KIND, "Installing the packages. This can take a few minutes.")
        return None
