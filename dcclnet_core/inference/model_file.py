"""The model file: a network's weights and all inference settings in one safetensors file."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from dcclnet_core.inference.tta import InferenceConfig
from dcclnet_core.networks.architecture import Architecture
from dcclnet_core.networks.factory import build_network
from dcclnet_core.networks.unet import UNet
from dcclnet_core.preprocessing.pipeline import PreprocessingConfig
from dcclnet_core.preprocessing.reference_statistics import ReferenceStatistics
from dcclnet_core.schemas.label_classes import LabelClass
from dcclnet_core.storage.migrations import migrate
from dcclnet_core.storage.model_metadata import (
    METADATA_KEY,
    MODEL_FORMAT_VERSION,
    create_corrupt_model_error,
    read_model_metadata,
)
from dcclnet_core.storage.run_directory import resolve_model_path
from dcclnet_core.utils.atomic_io import write_bytes_atomically
from dcclnet_core.utils.codec import decode, encode


@dataclass(frozen=True)
class Model:
    """Holds a trained network and everything that inference needs."""

    network: UNet
    architecture: Architecture
    preprocessing: PreprocessingConfig
    classes: tuple[LabelClass, ...]
    training_metadata: dict[str, Any]
    """The recipe and the results of training. It contains no paths and no patient information."""
    inference_config: InferenceConfig = field(default_factory=InferenceConfig)
    reference_statistics: ReferenceStatistics = field(default_factory=ReferenceStatistics)


def save_model(path: Path, model: Model) -> None:
    """Write `model` to `path` atomically."""
    weights = {name: tensor.cpu().contiguous() for name, tensor in model.network.state_dict().items()}
    metadata = {
        "format_version": MODEL_FORMAT_VERSION,
        "architecture": encode(model.architecture),
        "preprocessing": encode(model.preprocessing),
        "finishing": encode(model.inference_config),
        "familiar": encode(model.reference_statistics),
        "classes": [encode(label_class) for label_class in model.classes],
        "training": model.training_metadata,
        "weights_sha256": _compute_weights_digest(weights),
    }
    write_bytes_atomically(path, safetensors.torch.save(weights, {METADATA_KEY: json.dumps(metadata)}))


def load_model(source: Path) -> Model:
    """Read a model onto the CPU.

    Args:
        source: A model file, or a run directory that contains one.

    Returns:
        The model, migrated from any supported format.

    Raises:
        InputError: The file is missing, damaged, not a model, or of a newer format.
    """
    path = resolve_model_path(source)
    read_model_metadata(path)  # raises a specific error for a foreign or newer file
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = json.loads(file.metadata()[METADATA_KEY])
            # Copied, so that the file is not held open while a trainer replaces it.
            weights = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        return _decode_model(metadata, weights)
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError, RuntimeError) as error:
        raise create_corrupt_model_error(path) from error


def _decode_model(metadata: Mapping[str, Any], weights: dict[str, Tensor]) -> Model:
    metadata = migrate("model", metadata)
    architecture = Architecture.from_json(metadata["architecture"])
    classes = tuple(decode(LabelClass, label_class) for label_class in metadata["classes"])
    if _compute_weights_digest(weights) != metadata["weights_sha256"] or len(classes) + 1 != architecture.class_count:
        raise ValueError("the weights do not match their metadata")
    with torch.random.fork_rng(devices=[]):  # the meta device would import torch's compiler, which takes a second
        network = build_network(architecture)
    network.load_state_dict(weights)
    preprocessing = decode(PreprocessingConfig, metadata["preprocessing"])
    inference_config = decode(InferenceConfig, metadata["finishing"])
    reference_statistics = decode(ReferenceStatistics, metadata["familiar"])
    return Model(
        network, architecture, preprocessing, classes, metadata["training"], inference_config, reference_statistics
    )


def _compute_weights_digest(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].numpy().tobytes())
    return digest.hexdigest()
