"""Run inference: segment scans with a trained model and write the results."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from dcclnet_core.data.discovery.loader import StrPath, to_absolute_path, to_absolute_paths
from dcclnet_core.errors import AmbiguousInputError, EngineError, InputError, format_suggestion, translate_exceptions
from dcclnet_core.inference.inputs import find_scans
from dcclnet_core.inference.model_file import Model, load_model
from dcclnet_core.inference.output_paths import InferenceTask, OutputFormat, create_inference_tasks
from dcclnet_core.inference.postprocessing import RemovedComponents
from dcclnet_core.inference.segmenter import Segmenter
from dcclnet_core.io.image_reader import count_frames, read_header
from dcclnet_core.messages import Message, join_messages
from dcclnet_core.runtime.process_settings import enable_memory_reuse
from dcclnet_core.schemas.cases import ScanSource
from dcclnet_core.schemas.dataset_options import LabelOptions, ScanHeader, validate_dataset_options
from dcclnet_core.schemas.events import Event, EventCallback, ignore_event
from dcclnet_core.storage.output_manifest import OutputManifest


def segment(
    model: StrPath,
    inputs: StrPath | Iterable[StrPath],
    *,
    out: StrPath,
    output_format: OutputFormat = "same",
    scan_header: ScanHeader | None = None,
    device: str = "auto",
    on_event: EventCallback = ignore_event,
) -> dict[Path, Path]:
    """Write a segmentation for each scan.

    If some scans fail, the remaining scans are processed before the error is raised.

    Args:
        model: A model file or a run directory.
        inputs: Scans, directories or dataset YAML files.
        out: The output directory.
        output_format: `same` for the format of each scan, or `seg.nrrd` for a Slicer segmentation.
        scan_header: For a scan with missing geometry, `stated` uses its header, and `labelled` uses the geometry of the
            labeled training scans.
        device: `auto`, `cpu`, `cuda`, an indexed GPU such as `cuda:1`, or `mps`.
        on_event: Receives one event per segmented scan, and warnings.

    Returns:
        The path of each segmentation, by the path of its scan or of one file of its DICOM series. If the frames of a
        scan are written to separate files, the value is their directory.

    Raises:
        InputError: An option, the model or a scan is invalid, or an output would overwrite another file. In the last
            case, nothing is written.
        EngineError: A failure was not caused by the input, for example a failed write or exhausted memory.
    """
    if output_format not in get_args(OutputFormat):
        raise InputError(
            "invalid-option",
            "The format cannot be '{value}'. {suggestion}",
            value=output_format,
            suggestion=format_suggestion(output_format, get_args(OutputFormat)),
        )
    validate_dataset_options({"scan_header": scan_header})
    with translate_exceptions():
        loaded_model = load_model(to_absolute_path(model))
        output_directory = to_absolute_path(out)
        manifest = OutputManifest()
        modality_count = loaded_model.preprocessing.modality_count
        scans = find_scans(to_absolute_paths(inputs), output_directory, modality_count, manifest, on_event)
        options = LabelOptions(scan_header=scan_header)
        sources = {
            file: _resolve_fourth_axis(source.with_options(options), loaded_model) for file, source in scans.items()
        }
        tasks = create_inference_tasks(sources, output_directory, output_format, manifest)
        failures = run_inference_tasks(tasks, loaded_model, device, manifest, on_event)
    if failures:
        error_type = InputError if all(isinstance(error, InputError) for error in failures) else EngineError
        raise error_type(
            "scans-not-segmented",
            "{failure_count} of {scan_count} scans were not segmented.\n{causes}",
            failure_count=len(failures),
            scan_count=len(tasks),
            causes=join_messages("\n", failures),
        )
    return {source.image_path: path.parent if source.frame_number else path for source, path in tasks}


def run_inference_tasks(
    tasks: Sequence[InferenceTask], model: Model, device: str, manifest: OutputManifest, on_event: EventCallback
) -> list[EngineError]:
    """Segment each task's scan and write its output. A failed task does not stop the remaining tasks.

    Args:
        tasks: The scans and their output paths.
        model: The trained model.
        device: The device for inference.
        manifest: The manifest in which the outputs are recorded.
        on_event: Receives warnings, a `segmented` event per output, and a `question` event per ambiguous scan.

    Returns:
        The error of each failed task.
    """
    segmenter = Segmenter(model, device)
    on_event(Event("device", str(segmenter.runtime)))
    if model.training_metadata.get("undertrained"):
        on_event(Event("warning", "Warning: this model is undertrained. It cannot segment its own labeled scans."))
    elif not model.training_metadata.get("finished"):
        on_event(Event("warning", "Warning: this model's training has not finished."))

    failures = []
    with enable_memory_reuse(segmenter.runtime.device):
        for scan_number, task in enumerate(tasks, 1):
            progress = {"scan_number": scan_number, "scan_count": len(tasks)}
            try:
                details = _segment_scan(task, segmenter, manifest, on_event)
            except EngineError as error:
                failures.append(error)
                if isinstance(error, AmbiguousInputError):
                    on_event(_create_question_event(task, error, progress))
            else:
                on_event(_create_segmented_event(task, details, progress))
    return failures


def _create_question_event(task: InferenceTask, error: AmbiguousInputError, progress: dict[str, int]) -> Event:
    message = Message("[{scan_number}/{scan_count}] {scan} needs an answer.", scan=task.source.description, **progress)
    details = {"scan": str(task.source.image_path), "result": str(task.output_path), "choices": error.choices}
    return Event("question", message, details | progress)


def _create_segmented_event(task: InferenceTask, details: dict[str, Any], progress: dict[str, int]) -> Event:
    parts: list[str] = [Message("[{scan_number}/{scan_count}] {path}", path=task.output_path, **progress)]
    if details["removal_note"]:
        parts.append(details["removal_note"])
    if details["empty"]:
        parts.append("Warning: nothing was found in this scan.")
    return Event("segmented", join_messages("  ", parts), details | progress)


def _resolve_fourth_axis(source: ScanSource, model: Model) -> ScanSource:
    """Interpret a file's fourth axis as modalities only if the model was trained on such files."""
    has_stacked_modalities = model.preprocessing.has_stacked_modalities and not source.extra_modality_paths
    return replace(source, has_stacked_modalities=has_stacked_modalities)


def _segment_scan(
    task: InferenceTask, segmenter: Segmenter, manifest: OutputManifest, on_event: EventCallback
) -> dict[str, Any]:
    """Segment every frame of a scan, write the output, and return the details of the `segmented` event."""
    source, output_path = task
    scan_path = source.image_path
    grid = read_header(scan_path, "image").grid
    frame_count = 1 if source.frame_number or source.has_stacked_modalities else count_frames(scan_path, "image")
    labels = np.empty((frame_count, *grid.shape), np.uint8)
    removed_components = RemovedComponents()
    for frame_index in range(frame_count):
        scan = segmenter.read_scan(replace(source, frame_number=frame_index + 1) if frame_count > 1 else source)
        labels[frame_index], frame_removed_components = segmenter.predict_with_removals(scan)
        removed_components += frame_removed_components
        if frame_index == 0:  # Later frames would repeat the warnings.
            messages = [Message("Warning: {cause}", cause=cause) for _, cause in scan.warnings]
            messages += [
                Message("Warning: {path} {difference}. Check its result.", path=scan_path, difference=difference)
                for difference in segmenter.find_distribution_warnings(scan, labels[0])
            ]
            for message in messages:
                on_event(Event("warning", message, {"scan": str(scan_path)}))
    segmenter.write_prediction(output_path, labels, grid, scan_path, manifest)
    return {
        "scan": str(scan_path),
        "result": str(output_path),
        "empty": not labels.any(),
        "removed_components": removed_components.component_count,
        "removed_ml": segmenter.compute_removed_volume_ml(removed_components, scan.grid),
        "removal_note": segmenter.format_removal_note(removed_components, scan.grid),
    }
