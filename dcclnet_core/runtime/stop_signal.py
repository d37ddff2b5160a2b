"""Detection of stop requests, by signal or by stop file."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType


@contextmanager
def monitor_stop_requests(stop_file_path: Path) -> Iterator[Callable[[], bool]]:
    """Handle Ctrl-C, SIGTERM and SIGBREAK as stop requests. A second Ctrl-C raises `KeyboardInterrupt`.

    Args:
        stop_file_path: A file whose existence also requests a stop. Outside the main thread, only the file does.

    Yields:
        A function that returns whether a stop has been requested.
    """
    received_signals: list[int] = []

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        if signal_number == signal.SIGINT and signal_number in received_signals:
            raise KeyboardInterrupt
        received_signals.append(signal_number)

    names = ("SIGINT", "SIGTERM", "SIGBREAK") if threading.current_thread() is threading.main_thread() else ()
    signal_numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    previous_handlers = {signal_number: signal.signal(signal_number, handle_signal) for signal_number in signal_numbers}
    try:
        yield lambda: bool(received_signals) or stop_file_path.exists()
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler or signal.SIG_DFL)
