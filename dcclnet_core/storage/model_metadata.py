"""Read the metadata in a model's safetensors header, without importing torch."""

import json
from pathlib import Path
from typing import Any

from dcclnet_core.errors import InputError
from dcclnet_core.schemas.error_hints import ErrorHint

MODEL_FORMAT_VERSION = 4
METADATA_KEY = "dcclnet"
_LENGTH_PREFIX_BYTE_COUNT = 8
_MAX_HEADER_BYTE_COUNT = 100_000_000  # the limit of the safetensors library


def read_model_metadata(path: Path) -> dict[str, Any]:
    """Read a model's metadata, and check the file size against the tensor offsets in its header.

    Args:
        path: A safetensors file, which starts with the length of its JSON header.

    Returns:
        The metadata as it was stored, without migration.

    Raises:
        InputError: The file is missing or corrupt, is not a DCCLNet model, or has a newer format.
    """
    if not path.is_file():
        raise InputError(
            "model-not-found", "{path} does not exist. {hint}", path=path, hint=ErrorHint.PROVIDE_VALID_MODEL
        )
    try:
        with path.open("rb") as file:
            header_byte_count = int.from_bytes(file.read(_LENGTH_PREFIX_BYTE_COUNT), "little")
            if header_byte_count > _MAX_HEADER_BYTE_COUNT:
                raise ValueError(f"The header length {header_byte_count} exceeds {_MAX_HEADER_BYTE_COUNT} bytes.")
            header = json.loads(file.read(header_byte_count))
        file_metadata = header.pop("__metadata__", {})
        if METADATA_KEY not in file_metadata:
            raise InputError(
                "not-a-model", "{path} is not a DCCLNet model. {hint}", path=path, hint=ErrorHint.PROVIDE_VALID_MODEL
            )
        model_metadata = json.loads(file_metadata[METADATA_KEY])
        if model_metadata["format_version"] > MODEL_FORMAT_VERSION:
            raise InputError("newer-format", "{path} was made by a newer DCCLNet. Update DCCLNet to use it.", path=path)
        data_byte_count = max(tensor["data_offsets"][1] for tensor in header.values())
        expected_size = _LENGTH_PREFIX_BYTE_COUNT + header_byte_count + data_byte_count
        if path.stat().st_size != expected_size:
            raise ValueError(f"The file size differs from the {expected_size} bytes that its header describes.")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise create_corrupt_model_error(path) from error
    return model_metadata


def create_corrupt_model_error(path: Path) -> InputError:
    """Return the error for a model file at `path` that cannot be parsed."""
    return InputError(
        "corrupt-model",
        "{path} is damaged, or is not a DCCLNet model. {hint}",
        path=path,
        hint=ErrorHint.PROVIDE_VALID_MODEL,
    )
