"""The inference job for Slicer's Segment panel."""

from pathlib import Path
from typing import Any

from dcclnet_core.inference.model_file import load_model
from dcclnet_core.inference.output_paths import InferenceTask
from dcclnet_core.schemas.cases import ScanSource
from dcclnet_core.schemas.events import Event, EventCallback
from dcclnet_core.storage.output_manifest import OutputManifest
from dcclnet_core.utils.codec import decode
from dcclnet_core.workflows.segment import run_inference_tasks


def segment_scans(on_event: EventCallback, *, model_path: str, scan_output_pairs: list[list[Any]], device: str) -> None:
    """Segment scans with one model. The failure of one scan does not stop the job.

    Args:
        on_event: Receives a `segmented` event for each result, and a `warning` event for each failed scan.
        model_path: The model file.
        scan_output_pairs: For each scan, its encoded `ScanSource` and the path of its output file.
        device: The torch device name, or `auto`.

    Raises:
        InputError: The model cannot be loaded.
    """
    tasks = [InferenceTask(decode(ScanSource, source), Path(output_path)) for source, output_path in scan_output_pairs]
    for error in run_inference_tasks(tasks, load_model(Path(model_path)), device, OutputManifest(), on_event):
        on_event(Event("warning", error.message))
