"""Jobs for Slicer's Review and Scores panels: review queue, suggestions, assessment and volumetry."""

from dataclasses import replace
from typing import Any

from dcclnet_core import api
from dcclnet_core.evaluation.volumetry import CaseVolumes, MeasurementInput, measure_volumes
from dcclnet_core.schemas.cases import Dataset
from dcclnet_core.schemas.dataset_options import ScanHeader
from dcclnet_core.schemas.events import EventCallback
from dcclnet_core.schemas.label_classes import LabelClass
from dcclnet_core.utils.codec import decode

_SCAN_HEADER_HINT = "If that is correct, check 'Headers are right as stated' and measure again."


def build_review_queue(on_event: EventCallback, *, run_directory: str, device: str) -> None:
    """Call `api.review` on `device`. It stores the queue and the drafts in `run_directory`."""
    api.review(run_directory, device=device, on_event=on_event)


def suggest_scans(on_event: EventCallback, *, dataset: dict[str, Any], project_directory: str) -> dict[str, Any]:
    """Call `api.suggest` with the encoded `dataset` and `project_directory`, and return the queue's JSON form."""
    return api.suggest(Dataset.from_json(dataset), project=project_directory, on_event=on_event).to_json()


def assess_run(on_event: EventCallback, *, run_directory: str, **options: Any) -> None:
    """Call `api.assess` with the keyword arguments `options`. It stores the scores in `run_directory`."""
    api.assess(run_directory, on_event=on_event, **options)


def measure_cases(
    on_event: EventCallback,
    *,
    entries: list[dict[str, Any]],
    classes: list[dict[str, Any]],
    scan_header: ScanHeader | None,
) -> dict[str, Any]:
    """Measure the volume of each class in each label.

    Args:
        on_event: Unused.
        entries: For each case, an encoded `MeasurementInput`, or its `name` and the `reason` why it is skipped.
        classes: The encoded `LabelClass` of each class, to name the values of a label that has no names.
        scan_header: The default for the cases that do not set this option.

    Returns:
        The table's `header` and `rows`; `left_out`, the names of the cases with a missing volume; and
        `has_unconfirmed_header`, whether `scan_header="stated"` would allow another case to be measured.
    """
    declared_classes = tuple(decode(LabelClass, label_class) for label_class in classes)

    def parse_entry(entry: dict[str, Any]) -> MeasurementInput | CaseVolumes:
        if "reason" in entry:
            return CaseVolumes.from_skip_reason(entry["name"], entry["reason"])
        measurement_input = decode(MeasurementInput, entry)
        options = measurement_input.label_options
        options = replace(options, scan_header=options.scan_header or scan_header)
        return replace(measurement_input, label_options=options, classes=declared_classes)

    volumes = measure_volumes([parse_entry(entry) for entry in entries], _SCAN_HEADER_HINT)
    header, rows = volumes.table
    return {
        "header": header,
        "rows": rows,
        "left_out": [case.case_name for case in volumes.cases if case.is_skipped or None in case.volumes_ml.values()],
        "has_unconfirmed_header": any(case.has_unconfirmed_header for case in volumes.cases),
    }
