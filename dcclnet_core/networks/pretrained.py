"""Download of ImageNet-pretrained weights, and loading of them into the MobileNetV4 encoder and the Swin-UNet."""

from collections.abc import Callable
from pathlib import Path

from huggingface_hub.utils.tqdm import tqdm
from timm.models import adapt_input_conv, load_state_dict
from timm.models.swin_transformer import checkpoint_filter_fn
from torch import Tensor, nn

from dcclnet_core.config.pretrained import MOBILENET_WEIGHTS, PretrainedWeights
from dcclnet_core.downloads.watchdog import DownloadError, DownloadWatchdog
from dcclnet_core.errors import InputError, translate_exceptions
from dcclnet_core.networks.hub_download import WEIGHTS_FILE_NAME, ProgressCallback, download_file, find_cached_file
from dcclnet_core.networks.swin_unet import SwinUNet
from dcclnet_core.schemas.error_hints import ErrorHint

_MOBILENET_STEM_KEY = "conv_stem.weight"
_SWIN_PATCH_EMBEDDING_KEY = "patch_embed.proj.weight"
_RGB_CHANNEL_COUNT = 3


def fetch_imagenet_weights(
    weights: PretrainedWeights,
    on_message: Callable[[str], None],
    *,
    cache_directory: Path | None = None,
    on_progress: ProgressCallback | None = None,
) -> Path:
    """Return the path of a cached weights file, downloading it first if necessary.

    Args:
        weights: The weights to fetch.
        on_message: Receives one message before a download starts.
        cache_directory: The cache to download into. None selects the Hugging Face cache, which is always searched.
        on_progress: Receives the progress of the download. If None, a progress bar is printed.

    Returns:
        The path of the safetensors file.

    Raises:
        InputError: The cache is not accessible, or the download failed. In that case, `__cause__` is a `DownloadError`.
        EngineError: The disk is full.
    """
    repository = f"timm/{weights.model_name}"
    with translate_exceptions():
        cached_path = find_cached_file(repository) or find_cached_file(repository, cache_directory)
        if cached_path:
            return cached_path
        on_message(
            f"Downloading the {weights.display_name} ImageNet weights ({weights.size_megabytes} MB). This happens once."
        )
        with tqdm(
            desc=WEIGHTS_FILE_NAME, unit="B", unit_scale=True, mininterval=1, delay=1, disable=bool(on_progress)
        ) as progress_bar:

            def update_progress_bar(received_bytes: int, total_bytes: int) -> None:
                progress_bar.total = total_bytes
                progress_bar.update(received_bytes - progress_bar.n)

            try:
                return download_file(repository, cache_directory, on_progress or update_progress_bar)
            except DownloadError as error:
                raise InputError(
                    "download-failed",
                    "The ImageNet weights could not be downloaded: {cause}. {hint}",
                    cause=error,
                    hint=ErrorHint.PROVIDE_VIT_WEIGHTS,
                ) from error


def fetch_weights_with_watchdog(
    weights: PretrainedWeights,
    on_message: Callable[[str], None],
    *,
    cache_directory: Path | None = None,
    on_progress: ProgressCallback = lambda received_bytes, total_bytes: None,
) -> Path:
    """Call `fetch_imagenet_weights` without a progress bar, and abandon the download if it stalls.

    Args:
        weights: The weights to fetch.
        on_message: Receives one message before a download starts.
        cache_directory: The cache to download into. None selects the Hugging Face cache.
        on_progress: Receives the progress of the download, on a worker thread.

    Returns:
        The path of the safetensors file.

    Raises:
        EngineError: No data arrived within the watchdog's timeout, or `fetch_imagenet_weights` failed.
    """
    watchdog = DownloadWatchdog()

    def report_progress(received_bytes: int, total_bytes: int) -> None:
        watchdog.reset_timeout()
        on_progress(received_bytes, total_bytes)

    def fetch_weights() -> Path:
        return fetch_imagenet_weights(weights, on_message, cache_directory=cache_directory, on_progress=report_progress)

    return watchdog.run_with_timeout("The pretrained weights", fetch_weights)


def load_encoder_weights(encoder: nn.Module, path: Path) -> None:
    """Load MobileNetV4 weights, adapting the RGB stem convolution to the encoder's input channels.

    Args:
        encoder: The `MobileNetEncoder` to initialize.
        path: A safetensors or torch file with timm's state dict.

    Raises:
        InputError: The file is unreadable, or holds the weights of another network.
    """
    try:
        pretrained_state = load_state_dict(str(path))
        encoder_state = {key: pretrained_state[key] for key in encoder.state_dict()}
        channel_count = encoder.get_parameter(_MOBILENET_STEM_KEY).shape[1]
        encoder_state[_MOBILENET_STEM_KEY] = adapt_input_conv(channel_count, encoder_state[_MOBILENET_STEM_KEY])
        encoder.load_state_dict(encoder_state)
    except Exception as error:  # Parsing an arbitrary file can raise any exception type.
        raise InputError(
            "invalid-pretrained-weights",
            "{path} does not hold readable weights of timm's {model_name}.",
            path=path,
            model_name=MOBILENET_WEIGHTS.model_name,
        ) from error


def load_swin_t_weights(network: SwinUNet, path: Path) -> None:
    """Load Swin-T weights into the encoder, and copy each stage's blocks to the decoder stage of the same width.

    Args:
        network: The network to initialize.
        path: A safetensors or torch file with the state dict of Swin-T.

    Raises:
        InputError: The file is unreadable, or holds the weights of another network.
    """
    try:
        network.encoder.load_state_dict(_read_swin_encoder_state(network, path))
    except Exception as error:  # Parsing an arbitrary file can raise any exception type.
        raise InputError(
            "invalid-pretrained-weights",
            "{path} does not hold readable Swin-T weights. {hint}",
            path=path,
            hint=ErrorHint.PROVIDE_VIT_WEIGHTS,
        ) from error
    for stage_index in range(len(network.decoder)):
        encoder_blocks = network.encoder.get_submodule(f"layers.{stage_index}.blocks")
        network.decoder.get_submodule(f"{stage_index}.blocks").load_state_dict(encoder_blocks.state_dict())


def _read_swin_encoder_state(network: SwinUNet, path: Path) -> dict[str, Tensor]:
    initial_state = network.encoder.state_dict()
    # The third stage has six blocks in Swin-T and two in the Swin-UNet, so the other four are dropped.
    pretrained_state = {
        key: tensor
        for key, tensor in load_state_dict(str(path)).items()
        if ".blocks." not in key or key in initial_state
    }
    converted_state = checkpoint_filter_fn(pretrained_state, network.encoder)
    encoder_state = {key: converted_state[key] for key in initial_state}
    # The network repeats each input channel as RGB. Dividing by the channel count preserves the activations' scale.
    channel_count = initial_state[_SWIN_PATCH_EMBEDDING_KEY].shape[1] // _RGB_CHANNEL_COUNT
    rgb_weight = encoder_state[_SWIN_PATCH_EMBEDDING_KEY]
    encoder_state[_SWIN_PATCH_EMBEDDING_KEY] = rgb_weight.repeat(1, channel_count, 1, 1) / channel_count
    return encoder_state
