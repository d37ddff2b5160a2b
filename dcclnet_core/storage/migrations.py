"""Upgrade the content of stored files to the current format, as plain dictionaries.

Each step leaves newer content unchanged. Most recognize older content by the keys that it lacks, because checkpoints
and datasets store no version. A key whose absence means its field's default needs no step. That covers every version of
`result.json`, `lineage.json`, the project records and the case list in a Slicer scene.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

FileKind = Literal["request", "dataset", "plan", "model", "checkpoint", "scores", "queue"]
LEGACY_SIGNATURE = "unknown"
"""The signature of each case in a file from before run format 5. It matches no content."""

_Content = dict[str, Any]
_IDENTITY_DIRECTION = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0)
_DISABLED_TTA_AND_POSTPROCESSING = {"mirrors": False, "turns": False, "smallest_pieces": ()}


def migrate(kind: FileKind, data: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade stored content of any supported version.

    Args:
        kind: The kind of file that `data` was read from.
        data: The parsed content. It is not modified.

    Returns:
        Content that `codec.decode` accepts. A `format_version` key keeps its value.

    Raises:
        LookupError: `data` lacks a key that every version has.
        TypeError: A value in `data` has the wrong structure.
    """
    content = {**data}
    for upgrade in _UPGRADE_STEPS[kind]:
        content = upgrade(content)
    return content


def _upgrade_dataset_to_v3(dataset: _Content) -> _Content:
    """Before format 3, an empty slice was always background."""
    return dataset | {"cases": [{"rules": {"empty_slices": "complete"}} | case for case in dataset["cases"]]}


def _upgrade_run_config_to_v3(run_config: _Content) -> _Content:
    return run_config | {"dataset": _upgrade_dataset_to_v3(run_config["dataset"])}


def _upgrade_run_config_to_v5(run_config: _Content) -> _Content:
    """Before format 5, a scan with a default header was given the labeled scans' spacing."""
    if "location" in run_config:
        return run_config
    cases = [case | {"rules": case["rules"] | {"scan_header": "labelled"}} for case in run_config["dataset"]["cases"]]
    return run_config | {"dataset": run_config["dataset"] | {"cases": cases}}


def _upgrade_plan_to_v2(plan: _Content) -> _Content:
    """In format 1, the recipe determined all preprocessing."""
    if "preprocessing" in plan:
        return plan
    preprocessing = {"size": plan["recipe"]["size"], "intensity": plan["recipe"]["intensity"], "storage": {}}
    return plan | {"preprocessing": preprocessing, "finishing": _DISABLED_TTA_AND_POSTPROCESSING, "volumes": ()}


def _upgrade_plan_to_v5(plan: _Content) -> _Content:
    return _add_storage_convention(plan, plan["recipe"])


def _upgrade_model_to_v2(model: _Content) -> _Content:
    return model if model["format_version"] > 1 else model | {"finishing": _DISABLED_TTA_AND_POSTPROCESSING}


def _upgrade_model_to_v3(model: _Content) -> _Content:
    if "familiar" in model:
        return model
    # The storage convention is inferred first, because it depends on whether `familiar` was stored.
    model = _add_storage_convention(model, model["training"].get("recipe", {}))
    return model | {"familiar": {"is_ct": True if model["preprocessing"].get("ct_window") else None}}


def _upgrade_model_to_v4(model: _Content) -> _Content:
    """Model format 3 has the slice plane only in `familiar`."""
    if "storage" in model["preprocessing"]:
        return model
    return _add_storage_convention(model, model["training"].get("recipe", {}), {**model["familiar"]}.get("plane"))


def _upgrade_checkpoint_to_v3(checkpoint: _Content) -> _Content:
    """Format 2 may lack the agreement of each pseudo-label."""
    pseudo_labeler_state = checkpoint.get("teaching", {})
    if "taught" not in pseudo_labeler_state:
        return checkpoint
    agreements = [1.0] * len(pseudo_labeler_state["taught"])
    return checkpoint | {"teaching": {"agreements": agreements} | pseudo_labeler_state}


def _upgrade_checkpoint_to_v5(checkpoint: _Content) -> _Content:
    return {"hard_negatives": (), "first_steps": None} | checkpoint


def _upgrade_scores_to_v3(summary: _Content) -> _Content:
    """Before format 3, only the scores named the cases."""
    names = dict.fromkeys(score["case"] for score in summary["scores"])
    return {"cases": [{"name": name, "patient": name} for name in names], "folds": 0} | summary


def _upgrade_scores_to_v5(summary: _Content) -> _Content:
    return _add_legacy_inputs(summary, summary["cases"])


def _upgrade_queue_to_v5(queue: _Content) -> _Content:
    return _add_legacy_inputs(queue, queue["entries"])


def _add_storage_convention(parent: _Content, recipe: Mapping[str, Any], plane: str | None = None) -> _Content:
    preprocessing = {**parent["preprocessing"]}
    if "storage" in preprocessing:
        return parent
    storage: _Content = {"direction": _IDENTITY_DIRECTION}
    if preprocessing.get("physical", True):
        # Formats 1 and 2 do not record whether the labeled scans had headers, which matters unless training used flips.
        statistics = parent.get("familiar")
        has_orientation = bool(statistics["least_field"]) if statistics else not recipe.get("flip_probability")
        spacing = preprocessing.get("usual_spacing", (1.0, 1.0, 1.0))[::-1]
        storage = {"spacing": spacing, "has_orientation": has_orientation, "has_spacing": True}
    return parent | {"preprocessing": preprocessing | {"storage": storage | {"plane": plane}}}


def _add_legacy_inputs(content: _Content, cases: Iterable[Mapping[str, Any]]) -> _Content:
    if content.get("inputs") is not None:
        return content
    records = {case["name"]: {"change_token": "", "signature": LEGACY_SIGNATURE} for case in cases}
    return content | {"inputs": {"model_signature": "", "cases": records}}


_UPGRADE_STEPS: dict[FileKind, tuple[Callable[[_Content], _Content], ...]] = {
    "request": (_upgrade_run_config_to_v3, _upgrade_run_config_to_v5),
    "dataset": (_upgrade_dataset_to_v3,),
    "plan": (_upgrade_plan_to_v2, _upgrade_plan_to_v5),
    "model": (_upgrade_model_to_v2, _upgrade_model_to_v3, _upgrade_model_to_v4),
    "checkpoint": (_upgrade_checkpoint_to_v3, _upgrade_checkpoint_to_v5),
    "scores": (_upgrade_scores_to_v3, _upgrade_scores_to_v5),
    "queue": (_upgrade_queue_to_v5,),
}
