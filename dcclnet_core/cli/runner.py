"""Execution of a command: process settings, signal handling and exit statuses."""

import io
import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence

from dcclnet_core.errors import EngineError, translate_exceptions
from dcclnet_core.utils.garbage_collection import configure_garbage_collector
from dcclnet_core.utils.openmp import OPENMP_ENVIRONMENT_DEFAULTS


def run_command(
    parser: ArgumentParser,
    handler: Callable[[Namespace], int],
    argv: Sequence[str] | None,
    *,
    interrupt_hint: str = "",
) -> int:
    """Parse the arguments and call `handler`. Expected errors are printed to standard error without a traceback.

    Args:
        parser: The command's argument parser.
        handler: Executes the command and returns its exit status.
        argv: The arguments. None means that the command is the process's entry point: `sys.argv` is parsed, and the
            garbage collector is configured.
        interrupt_hint: A sentence appended to the message that is printed on SIGINT or SIGTERM.

    Returns:
        The result of `handler`; 2 after an `InputError`; or 1 after another `EngineError` or an interrupt.

    Raises:
        SystemExit: The arguments are invalid or include `--help`.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The console's encoding may not represent every file name.
    arguments = parser.parse_args(argv)
    for name, value in OPENMP_ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    if argv is None:
        configure_garbage_collector()
    previous_sigterm_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with translate_exceptions():
            return handler(arguments)
    except EngineError as error:
        print(error, file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        print(f"Interrupted. What was saved earlier is intact. {interrupt_hint}".strip(), file=sys.stderr)
        return 1
    finally:
        signal.signal(signal.SIGTERM, previous_sigterm_handler)
