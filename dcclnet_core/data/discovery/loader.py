"""Load a `Dataset` from a directory or a dataset YAML, and apply the dataset options."""

from collections.abc import Iterable
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Unpack

from dcclnet_core.data.discovery.dataset_yaml import read_dataset_file
from dcclnet_core.data.discovery.declared_classes import reconcile_classes
from dcclnet_core.data.discovery.directory_dataset import load_directory_dataset
from dcclnet_core.data.discovery.external_metadata import apply_conventions
from dcclnet_core.data.discovery.frames import expand_frames
from dcclnet_core.errors import InputError
from dcclnet_core.schemas import filenames
from dcclnet_core.schemas.cases import Dataset, deduplicate_case_names, validate_case_count
from dcclnet_core.schemas.dataset_options import DatasetOptions, validate_dataset_options
from dcclnet_core.schemas.error_hints import ErrorHint

StrPath = str | PathLike[str]


def to_absolute_path(path: StrPath) -> Path:
    """Return `path` as an absolute path, with `~` expanded and symbolic links unresolved."""
    return Path(path).expanduser().absolute()


def to_absolute_paths(paths: StrPath | Iterable[StrPath]) -> list[Path]:
    """Return `paths`, which is one path or an iterable of paths, as a list of absolute paths."""
    if isinstance(paths, str | PathLike):
        return [to_absolute_path(paths)]
    return [to_absolute_path(path) for path in paths]


def load_dataset(
    data: StrPath | Dataset,
    labels: StrPath | None = None,
    unlabeled: StrPath | None = None,
    **dataset_options: Unpack[DatasetOptions],
) -> Dataset:
    """List the cases of a dataset, with one case per frame of a 4D scan.

    Args:
        data: A directory of scans, a single scan, a dataset YAML or a loaded `Dataset`.
        labels: The label directory. With None, labels are searched for in `data`.
        unlabeled: A directory of additional scans to use without labels, or None.
        **dataset_options: The options that `check` documents. They override those of a dataset YAML.

    Returns:
        The dataset, with unique case names and the findings of discovery.

    Raises:
        InputError: A path, metadata file or option is invalid, there are too many cases, or `labels` or `unlabeled`
            is combined with a dataset YAML.
        TypeError: A keyword argument is unknown.
    """
    validate_dataset_options(dataset_options)
    fourth_axis = dataset_options.get("fourth_axis")
    labeled_patient_count = dataset_options.get("labeled_patients")
    if isinstance(data, Dataset):
        dataset = data
    else:
        dataset = _load_from_path(to_absolute_path(data), labels, unlabeled, dataset_options)
    validate_case_count(len(dataset.cases))
    if labeled_patient_count is not None:
        dataset = dataset.limit_labeled_patients(labeled_patient_count)
    dataset = expand_frames(dataset, fourth_axis or dataset.fourth_axis)
    dataset = replace(
        dataset,
        cases=deduplicate_case_names(
            replace(case, options=case.options.with_overrides(dataset_options)) for case in dataset.cases
        ),
        missing_structures=dataset_options.get("missing_structures") or dataset.missing_structures,
    )
    return reconcile_classes(dataset)


def _load_from_path(
    path: Path, labels: StrPath | None, unlabeled: StrPath | None, dataset_options: DatasetOptions
) -> Dataset:
    extension = path.suffix.lower()
    if extension == filenames.SCENE_EXTENSION:
        raise InputError(
            "slicer-scene", "{path} is a Slicer scene. {hint}", path=path, hint=ErrorHint.IMPORT_SLICER_SCENES
        )
    if extension not in filenames.YAML_EXTENSIONS:
        return load_directory_dataset(
            path,
            to_absolute_path(labels) if labels else None,
            to_absolute_path(unlabeled) if unlabeled else None,
            use_train_list_order=dataset_options.get("labeled_patients") is not None,
            fourth_axis=dataset_options.get("fourth_axis"),
        )
    if labels or unlabeled:
        raise InputError(
            "dataset-file-with-directories",
            "{path} is a dataset YAML, which lists all cases. Add the others to it, and omit --labels and --unlabeled.",
            path=path,
        )
    return apply_conventions(read_dataset_file(path), {})
