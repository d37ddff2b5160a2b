"""Initialization of a new run's networks, from random or pretrained weights."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType

import torch

from dcclnet_core.config.pretrained import MOBILENET_WEIGHTS, SWIN_WEIGHTS, PretrainedWeights
from dcclnet_core.config.recipe import Recipe
from dcclnet_core.downloads.watchdog import DownloadError
from dcclnet_core.errors import EngineError, InputError
from dcclnet_core.messages import Message
from dcclnet_core.networks.dcclnet import DCCLNet
from dcclnet_core.planning.plan import Plan
from dcclnet_core.planning.training_setup import TeacherKind, TrainingSetup
from dcclnet_core.runtime.device import Runtime
from dcclnet_core.runtime.seeding import RandomStream, seed_torch
from dcclnet_core.runtime.timer import PausableTimer
from dcclnet_core.schemas.error_hints import ErrorHint
from dcclnet_core.schemas.events import Event, EventCallback


def initialize_networks(
    recipe: Recipe,
    setup: TrainingSetup,
    seed: int,
    runtime: Runtime,
    pretrained_paths: Mapping[PretrainedWeights, Path] = MappingProxyType({}),
) -> DCCLNet:
    """Create all networks of a run.

    Args:
        recipe: Selects the auxiliary decoders, the ViT and weight averaging.
        setup: Gives the architecture and the kind of teacher.
        seed: Determines the random weights. They are drawn on the CPU, so they do not depend on the device.
        runtime: The device to move the networks to.
        pretrained_paths: The weights files to load. A network without one keeps its random weights.

    Returns:
        The networks, in training mode except for the EMA network.

    Raises:
        InputError: A file in `pretrained_paths` does not contain the expected weights.
    """
    seed_torch(torch.device("cpu"), seed, RandomStream.NETWORK_INITIALIZATION)
    networks = DCCLNet(
        recipe,
        setup.architecture,
        pretrained_paths,
        has_consistency_teacher=setup.teacher_kind is TeacherKind.CONSISTENCY,
        has_ema_network=recipe.average_weights or setup.teacher_kind is TeacherKind.PSEUDO_LABELS,
    )
    if networks.vit is not None:
        networks.vit.set_fused_attention(runtime.device.type == "cuda")
    return runtime.move_module_to_device(networks)


def resolve_pretrained_paths(
    plan: Plan, weights_paths: Mapping[str, Path], timer: PausableTimer, on_event: EventCallback
) -> dict[PretrainedWeights, Path]:
    """Locate or download the pretrained weights that a plan needs.

    The default recipe must train offline, so a failed download of the encoder's weights is only a warning.

    Args:
        plan: Gives the networks and the source of their weights.
        weights_paths: The current location of each weights file that the user specified, by setting name.
        timer: The run's timer, which is paused during downloads.
        on_event: Receives `download` and `warning` events.

    Returns:
        The file of each set of weights to load.

    Raises:
        EngineError: A specified file does not exist, or the Swin-T weights could not be downloaded.
    """
    required_weights = []
    if plan.uses_pretrained_encoder:
        required_weights.append(MOBILENET_WEIGHTS)
    if plan.recipe.vit:
        required_weights.append(SWIN_WEIGHTS)

    paths = {}
    for weights in required_weights:
        source = plan.recipe.get_weights_source(weights)
        if source == "file":
            paths[weights] = weights_paths[weights.setting_name]
            if not paths[weights].is_file():
                raise InputError(
                    "weights-not-found",
                    "{path} does not exist. Set {setting} to imagenet, random or a file.",
                    path=paths[weights],
                    setting=weights.setting_name,
                )
        elif source == "imagenet":
            try:
                paths[weights] = _download_weights(weights, timer, on_event)
            except EngineError as error:
                if weights is SWIN_WEIGHTS:
                    raise
                on_event(_create_download_warning(error))
    return paths


def _download_weights(weights: PretrainedWeights, timer: PausableTimer, on_event: EventCallback) -> Path:
    from dcclnet_core.networks import pretrained  # imports timm, which takes seconds

    fetch_weights = (
        pretrained.fetch_imagenet_weights if weights is SWIN_WEIGHTS else pretrained.fetch_weights_with_watchdog
    )
    with timer.pause():
        return fetch_weights(weights, lambda message: on_event(Event("download", message)))


def _create_download_warning(error: EngineError) -> Event:
    cause = error.message
    if isinstance(error.__cause__, DownloadError):
        cause = Message("Cause: {cause}.", cause=error.__cause__)
    message = Message(
        "Warning: the pretrained encoder could not be downloaded, so the model will be less accurate. {cause} {hint}",
        cause=cause,
        hint=ErrorHint.PROVIDE_ENCODER_WEIGHTS,
    )
    return Event("warning", message)
