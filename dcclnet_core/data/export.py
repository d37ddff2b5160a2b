"""Export cases as NRRD files that contain voxels, geometry and segments, and no other header fields."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from dcclnet_core.data.discovery.dataset_yaml import DATASET_FILE_NAME, write_dataset_file
from dcclnet_core.data.draft_detection import tag_segments_if_draft
from dcclnet_core.errors import EngineError
from dcclnet_core.geometry.grid import Grid
from dcclnet_core.io.formats.nrrd_geometry import create_true_affine_metadata, remove_orientation
from dcclnet_core.io.formats.seg_nrrd import create_segment_fields
from dcclnet_core.io.image_reader import count_frames, read_header
from dcclnet_core.io.label_reader import read_labels, read_stored_labels
from dcclnet_core.io.label_writer import get_smallest_label_dtype
from dcclnet_core.io.scan_reader import read_scan_source
from dcclnet_core.schemas import filenames
from dcclnet_core.schemas.cases import Case, Dataset, Role, ScanSource
from dcclnet_core.schemas.dataset_options import LabelOptions
from dcclnet_core.schemas.events import Event, EventCallback
from dcclnet_core.schemas.modality_codes import MODALITY_BY_DICOM_CODE
from dcclnet_core.utils.atomic_io import write_atomically
from dcclnet_core.utils.parallel import map_in_parallel


def export_dataset(dataset: Dataset, output_directory: Path, on_event: EventCallback) -> None:
    """Copy a dataset with numbered case and patient names. The dataset YAML is written last.

    Args:
        dataset: The cases to export, in the order of their numbers. Ignored cases are skipped.
        output_directory: The directory that receives `scans/`, `labels/` and the dataset YAML.
        on_event: Called with a progress event after each case.

    Raises:
        InputError: A scan or label cannot be read.
        EngineError: A file cannot be written.
    """
    source_cases = dataset.exclude_role(Role.IGNORED).cases
    patient_aliases: dict[str, str] = {}
    target_cases = []
    for case_number, case in enumerate(source_cases, 1):
        next_alias = f"patient{len(patient_aliases) + 1:03}"
        patient = patient_aliases.setdefault(filenames.normalize_name(case.patient), next_alias)
        target_cases.append(_create_target_case(case, f"case{case_number:03}", patient, output_directory))

    case_count = len(target_cases)
    for exported_count, _ in enumerate(map_in_parallel(_copy_case, zip(source_cases, target_cases, strict=True)), 1):
        message = f"Exported {exported_count} of {case_count} scans."
        on_event(Event("progress", message, {"progress": exported_count / case_count}))
    write_dataset_file(output_directory / DATASET_FILE_NAME, replace(dataset, cases=tuple(target_cases)))


def _create_target_case(case: Case, name: str, patient: str, output_directory: Path) -> Case:
    label_path = None
    if case.label_path:
        label_path = output_directory / "labels" / f"{name}{filenames.SEGMENTATION_EXTENSION}"
    if case.has_stacked_modalities:
        modality_count = count_frames(case.image_path, "image")
    else:
        modality_count = 1 + len(case.extra_modality_paths)
    stems = [f"{name}_{index:04}" for index in range(modality_count)] if modality_count > 1 else [name]
    image_path, *extra_paths = (output_directory / "scans" / f"{stem}.nrrd" for stem in stems)
    # NRRD cannot store the DICOM modality, so it becomes an option of the case.
    dicom_code = read_header(case.image_path, "image").modality or ""
    options = replace(case.options, modality=case.options.modality or MODALITY_BY_DICOM_CODE.get(dicom_code))
    return Case(
        name, image_path, label_path, patient, case.role, extra_modality_paths=tuple(extra_paths), options=options
    )


def _copy_case(case_pair: tuple[Case, Case]) -> None:
    source_case, target_case = case_pair
    scan_grid = copy_scan(source_case.source, target_case.source.file_paths, compressed=True, for_display=False)
    if source_case.label_path and target_case.label_path:
        copy_labels(
            source_case.label_path,
            target_case.label_path,
            source_case.frame_number,
            options=source_case.options,
            scan_grid=scan_grid,
            for_display=False,
        )


def copy_scan(source: ScanSource, target_paths: Sequence[Path], *, compressed: bool, for_display: bool = True) -> Grid:
    """Copy a scan to one NRRD file per modality.

    Args:
        source: The scan to copy.
        target_paths: The output file of each modality. Modalities without an output file are skipped.
        compressed: Whether to compress the voxels.
        for_display: Whether to position the copy where Slicer would load the original, so that the same segmentation
            overlays both.

    Returns:
        The grid of the original scan.

    Raises:
        InputError: The scan cannot be read.
        EngineError: A file cannot be written.
    """
    scan = read_scan_source(source)
    grid = scan.grid.get_display_grid() if for_display else scan.grid
    for stored_voxels, target_path in zip((scan.voxels, *scan.extra_modalities), target_paths, strict=False):
        voxels = stored_voxels.astype(np.float32) if stored_voxels.dtype in (bool, np.float16) else stored_voxels
        image = grid.create_image(voxels)
        if for_display:
            for key, value in create_true_affine_metadata(scan.grid).items():
                image.SetMetaData(key, value)
        write_image(image, target_path, compressed=compressed)
        if not (grid.has_stored_direction or for_display):
            remove_orientation(target_path)
    return scan.grid


def copy_labels(
    source_path: Path,
    target_path: Path,
    frame_number: int | None = None,
    grid: Grid | None = None,
    options: LabelOptions | None = None,
    *,
    scan_grid: Grid | None = None,
    for_display: bool = True,
) -> None:
    """Copy a label to a Slicer segmentation, preserving its layers. An unnamed value 3 is written as `Label 3`.

    Args:
        source_path: A label file or a directory of masks.
        target_path: The `.seg.nrrd` file to write.
        frame_number: The frame of a 4D label, counted from 1, or None for a 3D label.
        grid: The geometry to assign to the voxels, without resampling. None uses the label's geometry.
        options: How the label's values are interpreted. None uses the defaults.
        scan_grid: The grid of the label's scan. None assumes that it equals the label's grid.
        for_display: As in `copy_scan`. With the same value, the copies of a scan and its label are aligned.

    Raises:
        InputError: The label cannot be read.
        EngineError: The file cannot be written.
    """
    label_volume, segments = read_stored_labels(source_path, frame_number, options or LabelOptions())
    grid = grid or label_volume.grid
    scan_grid = scan_grid or grid
    grid = grid.to_scan_space(scan_grid)
    if for_display and scan_grid.itk_grid:
        grid = grid.transform(scan_grid, scan_grid.itk_grid)
    label_volume = replace(label_volume, grid=replace(grid, itk_grid=None))
    if source_path.is_file():  # a directory of masks is never a draft
        segments = tag_segments_if_draft(
            read_labels(source_path, frame_number), frame_number, segments, label_volume.grid
        )
    voxels = label_volume.voxels.reshape(*label_volume.grid.shape, -1)
    rounded_voxels = np.rint(voxels) if voxels.dtype.kind == "f" else voxels
    voxels = rounded_voxels.astype(get_smallest_label_dtype(segments))
    layers = [label_volume.grid.create_image(voxels[..., layer]) for layer in range(voxels.shape[-1])]
    image = sitk.Compose(layers) if len(layers) > 1 else layers[0]
    for key, value in create_segment_fields(segments, label_volume.grid).items():
        image.SetMetaData(key, value)
    write_image(image, target_path, compressed=True)


def write_image(image: sitk.Image, target_path: Path, *, compressed: bool) -> None:
    """Write an image atomically.

    Args:
        image: The image, with its metadata.
        target_path: The output file. Its extension selects the format.
        compressed: Whether to compress the voxels, at the fastest level.

    Raises:
        EngineError: ITK cannot write the file.
    """
    with write_atomically(target_path) as temporary_path:
        try:
            sitk.WriteImage(image, str(temporary_path), useCompression=compressed, compressionLevel=1)
        except RuntimeError as error:
            raise EngineError(
                "write-failed", "{path} could not be written. Check that its drive has free space.", path=target_path
            ) from error
