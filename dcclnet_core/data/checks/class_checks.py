"""Check that segment names and values map to the same classes in every label."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import combinations, product

from dcclnet_core.data.case_summary import CaseSummary
from dcclnet_core.messages import Message
from dcclnet_core.schemas.cases import Case, Dataset, Role
from dcclnet_core.schemas.dataset_options import format_merge_choice, list_option_choices
from dcclnet_core.schemas.error_hints import ErrorHint
from dcclnet_core.schemas.events import Finding
from dcclnet_core.schemas.filenames import normalize_name
from dcclnet_core.schemas.label_classes import (
    MAX_CLASS_COUNT,
    LabelClass,
    collect_classes,
    get_class_indices,
    is_default_name,
)
from dcclnet_core.utils.formatting import format_truncated_list

_NAME_SIMILARITY_THRESHOLD = 0.8
_BINARY_FOREGROUND_VALUES = {1, 255}


def collect_annotated_classes(
    labeled_summaries: Sequence[CaseSummary], declared_classes: Sequence[LabelClass]
) -> tuple[LabelClass, ...]:
    """Return the classes that have voxels in `labeled_summaries`, matched to `declared_classes` where possible."""
    segments = [segment for summary in labeled_summaries for segment in summary.nonempty_segments]
    classes = collect_classes(segments, declared_classes)
    annotated_indices = set(get_class_indices(segments, classes))
    return tuple(label_class for index, label_class in enumerate(classes, 1) if index in annotated_indices)


def check_segment_names(
    summaries: Sequence[CaseSummary], classes: Sequence[LabelClass], declared_classes: Sequence[LabelClass]
) -> Iterator[Finding]:
    """Find segments that could be matched across files in more than one way.

    Args:
        summaries: The cases with a usable label. Test cases are not checked.
        classes: The classes to be trained.
        declared_classes: The classes that the dataset declares. Segments that match one are unambiguous.

    Yields:
        An error if names and unnamed values are mixed, and one if several files use Slicer's default names.
    """
    named_segments = []
    unnamed_segments = []
    for summary in summaries:
        if summary.case.role is Role.TEST:
            continue
        segments = summary.nonempty_segments
        for segment, class_index in zip(segments, get_class_indices(segments, declared_classes), strict=True):
            if class_index is not None:
                continue
            if segment.name:
                named_segments.append((summary.case, segment.name))
            else:
                unnamed_segments.append((summary.case, segment.value))
    yield from _find_name_value_conflict(named_segments, unnamed_segments)
    case_by_default_name = {name: case for case, name in named_segments if is_default_name(name)}
    if len(case_by_default_name) > 1 and len({case for case, _ in named_segments}) > 1:
        case = next(iter(case_by_default_name.values()))
        message = Message(
            "{names} are default names, as in {path}, and may mean different structures in each file. {hint}",
            names=format_truncated_list(sorted(case_by_default_name)),
            path=case.label_path,
            hint=ErrorHint.CONFIRM_DEFAULT_NAMES,
        )
        yield Finding("default-segment-names", "error", message, case.name, (_format_classes_choice(classes),))


def find_similar_classes(
    labeled_summaries: Sequence[CaseSummary], classes: Sequence[LabelClass], declared_classes: Sequence[LabelClass]
) -> Iterator[Finding]:
    """Find classes that may be one structure under two names, which would give it contradictory targets.

    Args:
        labeled_summaries: The labeled training cases.
        classes: The classes to be trained.
        declared_classes: The classes that the dataset declares. Two declared classes are known to be distinct.

    Yields:
        An error for each pair of similar classes that never occur in the same label.
    """
    cases_by_class_index = defaultdict(set)
    for summary in labeled_summaries:
        for class_index in get_class_indices(summary.annotated_segments, classes):
            cases_by_class_index[class_index].add(summary.case)
    declared_values = {label_class.value for label_class in declared_classes}
    for (first_index, first), (second_index, second) in combinations(enumerate(classes[:MAX_CLASS_COUNT], 1), 2):
        first_cases, second_cases = cases_by_class_index[first_index], cases_by_class_index[second_index]
        are_declared = {first.value, second.value} <= declared_values
        if first_cases.isdisjoint(second_cases) and not are_declared and _are_similar_classes(first, second):
            first_case = min(first_cases, key=lambda case: case.name)
            second_case = min(second_cases, key=lambda case: case.name)
            message = Message(
                "'{first_name}' in {first_path} and '{second_name}' in {second_path} may be one structure. {hint}",
                first_name=first.display_name,
                first_path=first_case.label_path,
                second_name=second.display_name,
                second_path=second_case.label_path,
                hint=ErrorHint.CONFIRM_SIMILAR_NAMES,
            )
            choices = (
                _format_classes_choice([first, second]),
                format_merge_choice(second.display_name, first.display_name),
            )
            yield Finding("lookalike-classes", "error", message, second_case.name, choices, (first_case.name,))


def check_class_coverage(
    summaries: Sequence[CaseSummary], classes: Sequence[LabelClass], dataset: Dataset
) -> Iterator[Finding]:
    """Compare the segments of each label with the classes to be trained.

    Args:
        summaries: The cases with a usable label, in any role.
        classes: The classes to be trained.
        dataset: The source of the declared classes and of the `missing_structures` option.

    Yields:
        An error for each training label that lacks a class, unless `missing_structures` is set. Also a warning for
        each label with a segment that is not trained, and one for declared classes that no training label has.
    """
    for summary in summaries:
        case = summary.case
        annotated_indices = get_class_indices(summary.annotated_segments, classes)
        missing_names = [
            label_class.display_name for index, label_class in enumerate(classes, 1) if index not in annotated_indices
        ]
        if missing_names and case.role is Role.LABELED and not dataset.missing_structures:
            message = Message(
                "{path} has no {names}. {hint}",
                path=case.label_path,
                names=format_truncated_list(missing_names),
                hint=ErrorHint.SPECIFY_MISSING_STRUCTURES,
            )
            yield Finding("missing-structure", "error", message, case.name, list_option_choices("missing_structures"))
        segments = summary.nonempty_segments
        class_indices = get_class_indices(segments, classes)
        unknown_names = [
            segment.display_name for segment, index in zip(segments, class_indices, strict=True) if index is None
        ]
        if unknown_names:
            message = Message(
                "{path} has {names}, which no labeled scan has and so is not learned.",
                path=case.label_path,
                names=format_truncated_list(unknown_names),
            )
            yield Finding("unknown-structure", "warning", message, case.name)
    trained_values = {label_class.value for label_class in classes}
    unannotated_names = [
        label_class.display_name for label_class in dataset.classes if label_class.value not in trained_values
    ]
    if classes and unannotated_names:
        message = Message(
            "No labeled scan has {names}, so it is not learned.", names=format_truncated_list(unannotated_names)
        )
        yield Finding("class-never-drawn", "warning", message)


def _format_classes_choice(classes: Sequence[LabelClass]) -> str:
    """Return the `Finding.choices` entry that declares `classes` unchanged."""
    names_by_value = {label_class.value: label_class.display_name for label_class in classes}
    return f"classes={json.dumps(names_by_value, ensure_ascii=False)}"


def _find_name_value_conflict(
    named_segments: Sequence[tuple[Case, str]], unnamed_segments: Sequence[tuple[Case, int]]
) -> Iterator[Finding]:
    """Yield an error if a name and an unnamed value may be one structure. If one label has both, they are distinct."""
    names_by_key: dict[str, dict[Case, str]] = defaultdict(dict)
    cases_by_value = defaultdict(list)
    for case, name in named_segments:
        names_by_key[normalize_name(name)][case] = name
    for case, value in unnamed_segments:
        cases_by_value[value].append(case)
    for names_by_case, (value, cases) in product(names_by_key.values(), cases_by_value.items()):
        if names_by_case.keys().isdisjoint(cases):
            case, name = next(iter(names_by_case.items()))
            message = Message(
                "{named_path} names its segments ('{name}') but {unnamed_path} only numbers them ({value}). {hint}",
                named_path=case.label_path,
                name=name,
                unnamed_path=cases[0].label_path,
                value=value,
                hint=ErrorHint.DECLARE_CLASS_NAMES,
            )
            yield Finding("names-and-numbers", "error", message, case.name, other_cases=(cases[0].name,))
            return


def _are_similar_classes(first: LabelClass, second: LabelClass) -> bool:
    if not (first.name and second.name):
        return {first.value, second.value} == _BINARY_FOREGROUND_VALUES
    first_name, second_name = normalize_name(first.name), normalize_name(second.name)
    if is_default_name(first_name) or is_default_name(second_name):
        return True
    return SequenceMatcher(None, first_name, second_name).ratio() > _NAME_SIMILARITY_THRESHOLD
