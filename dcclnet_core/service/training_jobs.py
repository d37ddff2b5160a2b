"""Jobs that start and resume training for Slicer's Train panel."""

from typing import Any

from dcclnet_core import api
from dcclnet_core.config.loader import load_recipe
from dcclnet_core.data.checks.report import InvalidDatasetError
from dcclnet_core.schemas.cases import Dataset
from dcclnet_core.schemas.events import EventCallback
from dcclnet_core.storage.migrations import migrate


def train_model(
    on_event: EventCallback,
    *,
    dataset: dict[str, Any],
    run_directory: str,
    device: str,
    weights_paths: dict[str, str],
    **options: Any,
) -> dict[str, Any]:
    """Start a training run.

    Args:
        on_event: Receives the run's events.
        dataset: The encoded `Dataset`, in any stored format version.
        run_directory: The directory of the new run.
        device: The torch device name, or `auto`.
        weights_paths: Local copies of the pretrained weights, by setting name. Each replaces the value `imagenet`.
        **options: Further keyword arguments of `api.train`, including `recipe` and `settings`.

    Returns:
        `finished`, which is False if the run was stopped; or `refused`, the dataset report, if a check failed.

    Raises:
        EngineError: A setting is invalid, or training failed.
    """
    recipe = load_recipe(options["recipe"], options["settings"])
    options["settings"] |= {key: path for key, path in weights_paths.items() if getattr(recipe, key) == "imagenet"}
    decoded_dataset = Dataset.from_json(migrate("dataset", dataset))
    try:
        result = api.train(decoded_dataset, out=run_directory, device=device, on_event=on_event, **options)
    except InvalidDatasetError as error:
        return {"refused": error.report.to_json()}
    return {"finished": result.finished}


def resume_training(on_event: EventCallback, *, run_directory: str, device: str) -> dict[str, Any]:
    """Resume the run in `run_directory` on `device`, and return `finished`, which is False if it was stopped again."""
    return {"finished": api.resume(run_directory, device=device, on_event=on_event).finished}
