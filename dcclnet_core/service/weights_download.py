"""The job that downloads or copies the pretrained weights into Slicer's workspace."""

import math
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dcclnet_core.config.pretrained import MOBILENET_WEIGHTS, PRETRAINED_WEIGHTS, PretrainedWeights
from dcclnet_core.downloads.watchdog import DownloadError, create_download_error, create_download_progress_event
from dcclnet_core.errors import InputError
from dcclnet_core.networks.mobilenet_unet import MobileNetEncoder
from dcclnet_core.networks.pretrained import fetch_weights_with_watchdog, load_encoder_weights, load_swin_t_weights
from dcclnet_core.networks.swin_unet import SwinUNet
from dcclnet_core.schemas.events import Event, EventCallback
from dcclnet_core.utils.atomic_io import copy_file_atomically

_PROGRESS_INTERVAL_SECONDS = 1.0


def fetch_weights(on_event: EventCallback, *, output_directory: str, source_directory: str | None) -> None:
    """Add the missing pretrained weights to a directory. A file is stored only if it loads into its network.

    Args:
        on_event: Receives progress events.
        output_directory: The destination, which is created if necessary.
        source_directory: A directory of `.safetensors` files to copy from, or None to download.

    Raises:
        EngineError: A download failed.
        InputError: No source file contains the weights of one of the networks.
    """
    Path(output_directory).mkdir(parents=True, exist_ok=True)
    on_event(Event("progress", "Fetching the pretrained weights."))
    missing_names = []
    for weights in PRETRAINED_WEIGHTS:
        output_path = Path(output_directory, weights.file_name)
        if output_path.exists():
            continue
        # This directory remains after a failed or canceled job, so that the next job resumes the download.
        cache_directory = Path(output_directory, f".download-{weights.setting_name}")
        candidate_paths: Iterable[Path]
        if source_directory:
            candidate_paths = Path(source_directory).glob("*.safetensors")
        else:
            candidate_paths = [_download_weights(weights, cache_directory, on_event)]
        if source_path := _find_loadable_file(weights, candidate_paths):
            copy_file_atomically(source_path, output_path)
        else:
            missing_names.append(weights.display_name)
        shutil.rmtree(cache_directory, ignore_errors=True)
    if missing_names:
        raise InputError(
            "weights-not-found",
            "{source} does not contain the {names} weights.",
            source=source_directory or "The download",
            names=" or ".join(missing_names),
        )


def _find_loadable_file(weights: PretrainedWeights, paths: Iterable[Path]) -> Path | None:
    """Identify `weights` by loading each file, because a browser saves every download as `model.safetensors`."""
    for path in paths:
        with suppress(InputError):
            if weights is MOBILENET_WEIGHTS:
                load_encoder_weights(MobileNetEncoder(1), path)
            else:
                load_swin_t_weights(SwinUNet(1, 2), path)
            return path
    return None


def _download_weights(weights: PretrainedWeights, cache_directory: Path, on_event: EventCallback) -> Path:
    last_event_time = -math.inf

    def on_progress(received_bytes: int, total_bytes: int) -> None:
        nonlocal last_event_time
        if received_bytes == total_bytes or time.monotonic() - last_event_time >= _PROGRESS_INTERVAL_SECONDS:
            last_event_time = time.monotonic()
            on_event(create_download_progress_event("the pretrained weights", received_bytes, total_bytes))

    try:
        return fetch_weights_with_watchdog(
            weights, lambda _: None, cache_directory=cache_directory, on_progress=on_progress
        )
    except InputError as error:
        if isinstance(error.__cause__, DownloadError):
            raise create_download_error("The pretrained weights", error.__cause__.message) from error
        raise
