"""Reconcile a dataset's declared classes with the renames in its `segments` option."""

from collections.abc import Sequence
from dataclasses import replace

from dcclnet_core.schemas.cases import Dataset
from dcclnet_core.schemas.dataset_options import LabelOptions, parse_bare_value
from dcclnet_core.schemas.filenames import normalize_name
from dcclnet_core.schemas.label_classes import LabelClass


def reconcile_classes(dataset: Dataset) -> Dataset:
    """Make the `segments` option and the declared classes consistent.

    Args:
        dataset: A dataset whose cases have their final label options.

    Returns:
        The dataset in which a rename of a class name also applies to its label value, and each value that is given
        the same name in every label is declared as a class.
    """
    cases = tuple(
        replace(case, options=_extend_renames_to_values(case.options, dataset.classes)) for case in dataset.cases
    )
    distinct_options = {case.options for case in cases if case.label_path}
    rename_sets = [set(options.get_value_renames().items()) for options in distinct_options]
    common_renames = dict(set.intersection(*rename_sets)) if rename_sets else {}
    classes = {
        label_class.value: label_class for label_class in dataset.classes if label_class.value not in common_renames
    }
    for value, name in sorted(common_renames.items()):
        if not name or parse_bare_value(name) is not None:  # the value is ignored, or merged into an unnamed value
            continue
        if all(normalize_name(name) != normalize_name(label_class.display_name) for label_class in classes.values()):
            classes[value] = LabelClass(value, name)
    return replace(dataset, cases=cases, classes=tuple(classes.values()))


def _extend_renames_to_values(options: LabelOptions, classes: Sequence[LabelClass]) -> LabelOptions:
    if not options.segments:
        return options
    renamed_values = options.get_value_renames()
    new_names = {normalize_name(old_name): new_name for old_name, new_name in options.segments}
    names_by_value = dict(options.value_names) or {
        label_class.value: label_class.display_name for label_class in classes
    }
    value_renames = {
        str(value): new_names[normalize_name(name)]
        for value, name in names_by_value.items()
        if normalize_name(name) in new_names and value not in renamed_values
    }
    return options.with_overrides({"segments": value_renames})
