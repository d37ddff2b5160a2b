"""Apply the class names and label options from nnU-Net's `dataset.json` or a MONAI Label datastore."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from dcclnet_core.io.formats.nifti_label_table import has_label_table
from dcclnet_core.io.monai_datastore import find_datastore_label_options
from dcclnet_core.schemas.cases import Case, Dataset
from dcclnet_core.schemas.dataset_options import LabelOptions
from dcclnet_core.schemas.filenames import normalize_name
from dcclnet_core.schemas.label_classes import LabelClass
from dcclnet_core.storage.external.dataset_json import DatasetJson, find_dataset_json
from dcclnet_core.storage.output_manifest import OutputManifest
from dcclnet_core.utils.codec import decode, encode


@dataclass(frozen=True)
class LabelConvention:
    """Describes how the tool that manages a label interprets its values."""

    options: LabelOptions = field(default_factory=LabelOptions)
    classes: tuple[LabelClass, ...] = ()
    """The classes of the label's dataset. A class that the label lacks is absent from the scan."""

    @classmethod
    def from_dataset_json(cls, dataset_json: DatasetJson) -> "LabelConvention":
        """Return the convention that `dataset_json` declares."""
        options = LabelOptions(
            # If an ignore label marks the unannotated voxels, every 0 is background.
            empty_slices="background" if dataset_json.ignore_label is None else "complete",
            ignore_label=dataset_json.ignore_label,
            value_names=dataset_json.value_names,
        )
        return cls(options, dataset_json.classes)


def find_label_convention(label_path: Path, manifest: OutputManifest) -> LabelConvention:
    """Find the label options and classes for scoring or measuring one label.

    Args:
        label_path: The label file.
        manifest: The record of files that `segment` wrote. Its classes take precedence over a metadata file.

    Returns:
        The convention. Its options and classes are empty if no metadata applies.

    Raises:
        InputError: A metadata file is invalid.
    """
    if dataset_json := find_dataset_json(label_path.parent):
        convention = LabelConvention.from_dataset_json(dataset_json)
    else:  # a datastore numbers each label independently, so it defines no dataset-wide classes
        convention = LabelConvention(find_datastore_label_options(label_path))
    classes = tuple(decode(LabelClass, record) for record in manifest.get_classes(label_path))
    if not classes:
        return convention
    # A result of `segment` uses the label values of its model, regardless of its directory.
    options = convention.options
    if options.ignore_label in {label_class.value for label_class in classes}:
        options = replace(options, ignore_label=None)
    value_names = tuple((label_class.value, label_class.name) for label_class in classes if label_class.name)
    if value_names:
        return LabelConvention(replace(options, value_names=value_names), classes)
    return LabelConvention(options, convention.classes or classes)


def apply_conventions(dataset: Dataset, dataset_json_by_path: Mapping[Path, DatasetJson]) -> Dataset:
    """Complete a dataset from external metadata. Classes and options that the dataset specifies take precedence.

    Args:
        dataset: The dataset to complete.
        dataset_json_by_path: The `dataset.json` that lists each file. Other files are looked up by their directory.

    Returns:
        The dataset with the classes, label options, `missing_structures` and `fourth_axis` that the metadata implies.

    Raises:
        InputError: A metadata file is invalid.
    """
    conventions = {
        case.label_path: _find_case_convention(case.label_path, dataset_json_by_path)
        for case in dataset.cases
        if case.label_path
    }
    dataset_json_by_image = {
        case.image_path: dataset_json_by_path.get(case.image_path) or find_dataset_json(case.image_path.parent)
        for case in dataset.cases
    }
    class_lists = [convention.classes for convention in conventions.values() if convention.classes]
    external_classes = _create_classes(
        (label_class.value, label_class.display_name) for classes in class_lists for label_class in classes
    )
    name_sets = {
        frozenset(normalize_name(label_class.display_name) for label_class in classes) for classes in class_lists
    }
    has_uniform_classes = len(name_sets) == 1 and len(class_lists) == len(conventions)
    has_multiple_channels = any(
        dataset_json and len(dataset_json.channel_names) > 1 for dataset_json in dataset_json_by_image.values()
    )
    declared_names_by_value = {label_class.value: label_class.display_name for label_class in dataset.classes}
    declared_names = {normalize_name(label_class.display_name) for label_class in dataset.classes}
    renames = {
        label_class.display_name: declared_names_by_value[label_class.value]
        for label_class in external_classes
        if label_class.value in declared_names_by_value
    }

    def complete_case_options(case: Case) -> Case:
        options = LabelOptions()
        if case.label_path:
            options = _remove_redundant_names(conventions[case.label_path].options, external_classes, case.label_path)
        if options.ignore_label in declared_names_by_value:
            options = replace(options, ignore_label=None)
        dataset_json = dataset_json_by_image[case.image_path]
        value_names = tuple((value, renames.get(name, name)) for value, name in options.value_names)
        options = replace(options, modality=dataset_json.modality if dataset_json else None, value_names=value_names)
        overrides = encode(case.options) | {"segments": dict(case.options.segments)}
        return replace(case, options=options.with_overrides(overrides))

    undeclared_classes = [
        label_class
        for label_class in external_classes
        if label_class.value not in declared_names_by_value
        and normalize_name(label_class.display_name) not in declared_names
    ]
    return replace(
        dataset,
        cases=tuple(complete_case_options(case) for case in dataset.cases),
        classes=(*dataset.classes, *undeclared_classes),
        missing_structures=dataset.missing_structures or ("absent" if has_uniform_classes else None),
        fourth_axis=dataset.fourth_axis or ("sequences" if has_multiple_channels else None),
    )


def _remove_redundant_names(options: LabelOptions, classes: Iterable[LabelClass], label_path: Path) -> LabelOptions:
    """Clear `value_names` if `classes` implies them, unless they must override a label table in the file's header."""
    is_redundant = set(options.value_names) <= {(label_class.value, label_class.name) for label_class in classes}
    if options.value_names and is_redundant and not has_label_table(label_path):
        return replace(options, value_names=())
    return options


def _find_case_convention(label_path: Path, dataset_json_by_path: Mapping[Path, DatasetJson]) -> LabelConvention:
    if dataset_json := dataset_json_by_path.get(label_path) or find_dataset_json(label_path.parent):
        return LabelConvention.from_dataset_json(dataset_json)
    options = find_datastore_label_options(label_path)
    return LabelConvention(options, _create_classes(options.value_names))


def _create_classes(value_names: Iterable[tuple[int, str]]) -> tuple[LabelClass, ...]:
    """Return a class for each distinct pair, or no classes unless values and names correspond one to one."""
    pairs = list({(value, normalize_name(name)): (value, name) for value, name in value_names}.values())
    distinct_values = {value for value, _ in pairs}
    distinct_names = {normalize_name(name) for _, name in pairs}
    if len(distinct_values) < len(pairs) or len(distinct_names) < len(pairs):
        return ()
    return tuple(LabelClass(value, name) for value, name in sorted(pairs))
