"""Garbage collector settings for a process that runs only the engine."""

import atexit
import gc

_GENERATION_0_THRESHOLD = 50_000


def configure_garbage_collector() -> None:
    """Raise the collection threshold and skip the collection at exit, for the entire process.

    With the default settings, traversing torch's objects during its import and at exit takes a fifth of the start-up
    time.
    """
    gc.set_threshold(_GENERATION_0_THRESHOLD)
    atexit.register(gc.freeze)
