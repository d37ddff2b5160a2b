"""Whether the engine's Python environment is usable."""

from typing import Any

from dcclnet_core.errors import EngineError
from DCCLNetSlicerLib.app.task_runner import TaskGenerator
from DCCLNetSlicerLib.client.engine_client import EngineClient


class EngineEnvironment:
    """The state of the engine's Python environment.

    Attributes:
        info: The result of the last `inspect` job, or None if there is none yet.
        is_installing: Whether packages are being installed.
    """

    def __init__(self, engine: EngineClient) -> None:
        self.info: dict[str, Any] | None = None
        self.is_installing = False
        self._engine = engine

    @property
    def missing_packages(self) -> list[str]:
        """The names of the required packages that the last inspection reported as missing."""
        return [requirement.partition(">")[0] for requirement in self.info["missing"]] if self.info else []

    @property
    def is_ready(self) -> bool:
        """Whether jobs may start. This is also true before the first inspection ends, so that nothing waits for it."""
        return not (self.missing_packages or self.is_installing)

    def inspect(self) -> TaskGenerator[None]:
        """Update `info` with the engine's missing packages and devices."""
        self.info = None
        self.info = yield from self._engine.run_job("inspect", {})


def create_not_set_up_error() -> EngineError:
    """Return the error for an operation that needs the engine before it is ready."""
    return EngineError("not-set-up", "DCCLNet is not set up yet. See Set-up, at the top.")
