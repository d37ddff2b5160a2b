"""Entry point of the engine subprocess: `python start.py JOB_DIRECTORY`.

Slicer runs this file by its path with any Python that the user selected, so it must also parse in older versions.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"This is Python {sys.version.split()[0]}, and DCCLNet needs 3.11 or newer.")
    # Replace this script's directory on the import path with the directory that contains `dcclnet_core`.
    script_directory = Path(__file__).resolve().parent
    other_entries = [entry for entry in sys.path if Path(entry).resolve() != script_directory]
    sys.path[:] = [str(script_directory.parents[1]), *other_entries]

    from dcclnet_core.service.dispatcher import serve_requests

    serve_requests(Path(sys.argv[1]))
