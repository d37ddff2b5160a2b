"""Load a run config. The relocated data of a run older than format 5 is verified by its voxels."""

from dcclnet_core.data.legacy_case_matching import create_voxel_matcher
from dcclnet_core.storage.run_config import RunConfig
from dcclnet_core.storage.run_directory import RunDirectory


def load_run_config(run: RunDirectory) -> RunConfig:
    """Load the config of a run, without modifying its directory.

    Args:
        run: The run directory.

    Returns:
        The config, with each path mapped to the file's current location.

    Raises:
        InputError: The stored config is missing or unreadable.
    """
    return RunConfig.load_metadata(run, create_voxel_matcher)


def load_and_update_run_config(run: RunDirectory) -> RunConfig:
    """Load the config of a run and, if the run has moved, store its new paths.

    Args:
        run: The run directory. The caller must hold its lock.

    Returns:
        The result of `load_run_config`.

    Raises:
        InputError: The stored config is missing or unreadable.
    """
    run_config = load_run_config(run)
    run_config.save_if_moved(run)
    return run_config
