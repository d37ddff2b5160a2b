"""Distinguish a directory of per-structure binary masks, which is one label, from a directory of label maps."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from dcclnet_core.data.discovery.pairing import ScanFinder
from dcclnet_core.errors import InputError
from dcclnet_core.io.formats.nifti_label_table import has_label_table
from dcclnet_core.io.image_reader import ContentKind
from dcclnet_core.io.mask_reader import read_mask
from dcclnet_core.schemas import filenames
from dcclnet_core.storage.file_index import DiscoveredFile, is_label_directory_name, list_files, list_mask_paths
from dcclnet_core.storage.output_manifest import OutputManifest

_ANATOMICAL_NAME_PATTERN = re.compile(
    r"((left|right)_)?"
    r"(adrenal_gland|aorta|(urinary_)?bladder|body(_trunc)?|bone|brain|clavicula|colon|duodenum|esophagus|femur"
    r"|gallbladder|heart(_atrium|_myocardium|_ventricle)?|hip|humerus|kidney(_cyst)?|lesions?"
    r"|liver(_lesions|_segment_\d|_tumou?r|_vessels)?|lung(_airways|_nodules|_vessels|_(lower|middle|upper)_lobe)?"
    r"|pancreas|prostate|rib_(left|right)_\d+|sacrum|scapula|skull|small_bowel|spinal_cord|spleen|stomach"
    r"|subcutaneous_fat|trachea|tumou?r|vertebrae_[ctls]\d+)"
    r"(_(left|right))?"
)
_ANNOTATION_VERSION_PATTERN = re.compile(
    r"(.*[ _.-])?((rater|reader|observer|annotator|expert|version)[ _-]?\w?|v\d+|old|new|copy|final|draft)"
)


def find_unmarked_label_files(files: Sequence[DiscoveredFile]) -> set[DiscoveredFile]:
    """Find labels that their paths do not identify as labels.

    Args:
        files: The files to classify.

    Returns:
        The binary masks in directories with anatomical file names, and the files whose header has a label table.
    """
    files_by_directory = _group_by_directory(files)
    directories = _select_binary_directories(
        [
            directory
            for directory, directory_files in files_by_directory.items()
            if _has_anatomical_names(directory_files)
        ]
    )
    mask_paths = {path for directory in directories for path in list_mask_paths(directory)}
    return {file for file in files if file.path in mask_paths or has_label_table(file.path)}


def group_masks_by_directory(
    labels: Sequence[DiscoveredFile], paired_files: Sequence[DiscoveredFile], content: ContentKind = "image"
) -> list[DiscoveredFile]:
    """Replace the masks of each mask directory by one label for that directory.

    A file that pairs with one of `paired_files` by itself is never a mask. Otherwise, a mask directory is identified
    by anatomical file names, or by pairing as a directory. A file with a label table may also have any name, and is
    aliased so that it pairs as its directory would.

    Args:
        labels: The label files.
        paired_files: The scans or predictions that the labels will be paired with.
        content: Whether `paired_files` are read as images or as labels.

    Returns:
        The labels in their original order, with one entry per mask directory.
    """
    finder = ScanFinder(paired_files, content)
    name_counts = Counter(filenames.get_pairing_key(file.path) for file in labels)
    candidates = {}
    for directory, files in _group_by_directory(labels).items():
        if any(not filenames.get_pairing_key(file.path) or _has_match(file, finder) for file in files):
            continue
        mask_paths = set(list_mask_paths(directory))
        if mask_paths and mask_paths <= {file.path for file in files}:
            candidates[directory] = [file for file in files if file.path in mask_paths]
    paired_directories = {
        directory
        for directory, files in candidates.items()
        if _is_paired_mask_directory(directory, files, finder, name_counts)
    }
    anatomical_directories = {directory for directory, files in candidates.items() if _has_anatomical_names(files)}
    # A paired directory with several files needs no voxel test, because the mask reader reports non-binary files.
    single_file_directories = [
        directory for directory in paired_directories - anatomical_directories if len(candidates[directory]) == 1
    ]
    binary_directories = _select_binary_directories([*anatomical_directories, *single_file_directories])
    replacements: dict[DiscoveredFile, DiscoveredFile] = {}
    for directory, files in candidates.items():
        aliases = list(_list_aliases(directory, files[0].root))
        if directory in binary_directories:
            label = next((alias for alias in aliases if _has_match(alias, finder)), aliases[0])
            replacements |= dict.fromkeys(files, label)
        elif directory in paired_directories and len(files) > 1:
            replacements |= dict.fromkeys(files, aliases[0])
    for file in labels:
        if file not in replacements and not _has_match(file, finder) and has_label_table(file.path):
            generic_label = replace(file, alias_path=file.logical_path.with_name("label.nii"))
            if _matches_single_scan(generic_label, [filenames.get_pairing_key(file.path)], finder):
                replacements[file] = generic_label
    return list(dict.fromkeys(replacements.get(file, file) for file in labels))


def list_label_files(
    root: Path, *, excluded_paths: Sequence[Path] = (), paired_files: Sequence[DiscoveredFile] = ()
) -> list[DiscoveredFile]:
    """List files as `list_files` does, with each mask directory as one label.

    Args:
        root: A directory or a single file.
        excluded_paths: Subdirectories that are not entered.
        paired_files: The labels that the result will be paired with. If empty, the scans below `root` are used.

    Returns:
        The labels, preceded by any files that appear to be scans.

    Raises:
        InputError: `root` does not exist, or a directory cannot be opened.
    """
    files = list_files(root, excluded_paths=excluded_paths).files
    if root.is_file():
        return files
    masks = find_unmarked_label_files([file for file in files if not file.is_label_candidate])
    label_files = [file for file in files if file.is_label_candidate or file in masks]
    if not label_files:
        return group_masks_by_directory(files, paired_files, "label")
    scans = [file for file in files if not (file.is_label_candidate or file in masks)]
    return [*scans, *group_masks_by_directory(label_files, paired_files or scans, "label" if paired_files else "image")]


def list_predictions_and_references(
    prediction_root: Path, reference_root: Path
) -> tuple[list[DiscoveredFile], list[DiscoveredFile]]:
    """List both sides of an evaluation, using each side to identify the mask directories of the other.

    Args:
        prediction_root: The prediction file or directory.
        reference_root: The reference file or directory.

    Returns:
        The results of `list_label_files` for the predictions and for the references.

    Raises:
        InputError: A path does not exist, or a directory cannot be opened.
    """
    labels = list_label_files(reference_root, excluded_paths=[prediction_root])
    label_files = [file for file in labels if file.is_label_candidate]
    prediction_files = list_label_files(
        prediction_root, excluded_paths=[reference_root], paired_files=label_files or labels
    )
    return prediction_files, list_label_files(
        reference_root, excluded_paths=[prediction_root], paired_files=prediction_files
    )


def _has_match(label: DiscoveredFile, finder: ScanFinder) -> bool:
    scans, _ = finder.find_scans(label)
    return bool(scans)


def _group_by_directory(files: Sequence[DiscoveredFile]) -> dict[Path, list[DiscoveredFile]]:
    files_by_directory = defaultdict(list)
    for file in files:
        if filenames.get_file_format(file.path) not in (None, filenames.HDF5):
            files_by_directory[file.path.parent].append(file)
    return files_by_directory


def _list_aliases(directory: Path, root: Path) -> Iterator[DiscoveredFile]:
    """Yield the label named after `directory` and then, since that may have any name, after its parent."""
    if directory == root:
        yield DiscoveredFile(directory, root, root / f"{root.name}.nii", is_mask_directory=True)
    case_directory = directory.parent if directory != root and is_label_directory_name(directory.name) else directory
    alias_directories = [root] if case_directory == root else [case_directory, case_directory.parent]
    for alias_directory in alias_directories:
        if alias_directory == root:
            alias_path = root / "label.nii"
        else:
            alias_path = alias_directory.with_name(f"{alias_directory.name}.nii")
        yield DiscoveredFile(directory, root, alias_path, is_mask_directory=True)


def _is_paired_mask_directory(
    directory: Path, files: Sequence[DiscoveredFile], finder: ScanFinder, name_counts: Counter[str]
) -> bool:
    """Return whether `directory` pairs with exactly one scan, and its `files` may be named after structures."""
    keys = [filenames.get_pairing_key(file.path) for file in files]
    return (
        (len(keys) > 1 or (name_counts[keys[0]] > 1 and not has_label_table(files[0].path)))
        and not any(
            _ANNOTATION_VERSION_PATTERN.fullmatch(key) or filenames.split_frame_suffix(key)[1] is not None
            for key in keys
        )
        and (bool(files[0].case_directory_names) or directory.name.lower() == "segmentations")
        and _matches_single_scan(next(_list_aliases(directory, files[0].root)), keys, finder)
    )


def _matches_single_scan(label: DiscoveredFile, keys: Sequence[str], finder: ScanFinder) -> bool:
    """Return whether `label` pairs with exactly one scan, whose name does not resemble any of `keys`."""
    scans, _ = finder.find_scans(label)
    scan_paths = {scan.without_channel_suffix.logical_path for scan in scans}
    if len(scan_paths) != 1:
        return False
    # With the scan `case1`, the keys `case2` and `case3` are not structures but labels whose scans are missing.
    scan_key = filenames.get_pairing_key(scan_paths.pop())
    return _strip_numbers(scan_key) not in map(_strip_numbers, keys)


def _strip_numbers(name: str) -> str:
    return re.sub(r"[\d _.-]", "", name)


def _has_anatomical_names(files: Sequence[DiscoveredFile]) -> bool:
    return any(
        _ANATOMICAL_NAME_PATTERN.fullmatch(re.sub("[ -]", "_", filenames.get_pairing_key(file.path))) for file in files
    )


def _select_binary_directories(directories: Sequence[Path]) -> set[Path]:
    """Return the `directories` that contain binary masks.

    If `p1/tumor.nii` is the only file there and has several classes, `p2/tumor.nii` is a label map even if binary.
    """
    binary_directories = set(filter(_contains_binary_masks, directories))
    mask_names_by_directory = {
        directory: tuple(map(filenames.get_pairing_key, list_mask_paths(directory))) for directory in directories
    }
    label_map_names = {
        mask_names
        for directory, mask_names in mask_names_by_directory.items()
        if len(mask_names) == 1 and directory not in binary_directories
    }
    return {directory for directory in binary_directories if mask_names_by_directory[directory] not in label_map_names}


def _contains_binary_masks(directory: Path) -> bool:
    """Return whether the largest file, which would be the scan if there were one, is a binary mask.

    Results of `segment` and Slicer segmentations are complete labels, and are never masks.
    """
    mask_paths = list_mask_paths(directory)
    if not mask_paths or any(map(OutputManifest().has_entry, mask_paths)):
        return False
    if any(filenames.get_extension(path) == filenames.SEGMENTATION_EXTENSION for path in mask_paths):
        return False
    try:
        read_mask(max(mask_paths, key=lambda path: path.stat().st_size))
    except (InputError, OSError):
        return False
    return True
