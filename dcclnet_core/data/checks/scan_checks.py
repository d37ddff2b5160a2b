"""Check each scan's header and modality against those of the labeled scans."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from dcclnet_core.data.case_summary import CaseSummary
from dcclnet_core.errors import AmbiguousInputError
from dcclnet_core.messages import Message, join_messages
from dcclnet_core.preprocessing.reference_statistics import ReferenceStatistics
from dcclnet_core.preprocessing.scan_descriptor import ScanDescriptor
from dcclnet_core.preprocessing.storage_convention import StorageConvention
from dcclnet_core.schemas.cases import Role
from dcclnet_core.schemas.dataset_options import list_option_choices
from dcclnet_core.schemas.error_hints import ErrorHint
from dcclnet_core.schemas.events import Finding
from dcclnet_core.utils.formatting import format_truncated_list

_MAX_MESSAGES_PER_CODE = 3


def check_scan_consistency(
    summaries: Sequence[CaseSummary], labeled_summaries: Sequence[CaseSummary]
) -> Iterator[Finding]:
    """Compare each scan with the labeled scans.

    Args:
        summaries: The readable scans, in any role.
        labeled_summaries: The labeled training cases. If there are none, only reader warnings are yielded.

    Yields:
        Reader warnings, errors for ambiguous headers and mixed modalities, and a warning for each outlier scan.
    """
    yield from _collect_reader_warnings(summaries)
    if not labeled_summaries:
        return
    yield from _find_ambiguous_headers(summaries, labeled_summaries)
    statistics = compute_reference_statistics(summaries)
    if statistics.is_ct is None:
        yield _create_modality_finding(labeled_summaries)
    for summary in summaries:
        if not summary.descriptor:
            continue
        if differences := list(statistics.describe_scan_differences(summary.descriptor)):
            message = Message(
                "{scan} {differences}. Check that it belongs with them.",
                scan=summary.case.source.description,
                differences=join_messages("; it ", differences),
            )
            yield Finding("unlike-scan", "warning", message, summary.case.name)


def compute_reference_statistics(
    summaries: Sequence[CaseSummary], volumes_mm3: Sequence[Sequence[float]] = ()
) -> ReferenceStatistics:
    """Compute the statistics of the labeled scans that other scans are compared with.

    Args:
        summaries: The cases. Unlabeled and validation scans only contribute to modality detection, and test scans
            are not used.
        volumes_mm3: For each class, the volumes of its labeled structures.

    Returns:
        The reference statistics.
    """

    def collect_descriptors(*roles: Role) -> list[ScanDescriptor]:
        return [summary.descriptor for summary in summaries if summary.descriptor and summary.case.role in roles]

    return ReferenceStatistics.from_descriptors(
        collect_descriptors(Role.LABELED), volumes_mm3, collect_descriptors(Role.UNLABELED, Role.VALIDATION)
    )


def _collect_reader_warnings(summaries: Sequence[CaseSummary]) -> Iterator[Finding]:
    """Yield the first few warnings of each code, and summarize the rest. An exporter's defect recurs in every file."""
    case_names_by_code: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for summary in summaries:
        for code, message in summary.reader_warnings:
            case_names_by_code[code][message].append(summary.case.name)
    for code, case_names_by_message in case_names_by_code.items():
        warnings = list(case_names_by_message.items())
        for message, case_names in warnings[:_MAX_MESSAGES_PER_CODE]:
            yield Finding(code, "warning", message, case_names[0], other_cases=tuple(case_names[1:]))
        remaining_names = [name for _, case_names in warnings[_MAX_MESSAGES_PER_CODE:] for name in case_names]
        if remaining_names:
            message = Message("The same applies to {case_names}.", case_names=format_truncated_list(remaining_names))
            yield Finding(code, "warning", message, remaining_names[0], other_cases=tuple(remaining_names[1:]))


def _find_ambiguous_headers(
    summaries: Sequence[CaseSummary], labeled_summaries: Sequence[CaseSummary]
) -> Iterator[Finding]:
    grids = [summary.grid for summary in labeled_summaries if summary.grid]
    convention = StorageConvention.from_grids(grids)
    uses_spacing = any(grid.has_geometry for grid in grids)
    for summary in summaries:
        assert summary.grid
        try:
            convention.require_unambiguous(summary.grid, summary.case.source, uses_spacing=uses_spacing)
        except AmbiguousInputError as error:
            yield Finding(error.code, "error", error.message, summary.case.name, error.choices)


def _create_modality_finding(labeled_summaries: Sequence[CaseSummary]) -> Finding:
    """Create the error for a mix of CT and non-CT scans. It is attached to the first case of the smaller group."""
    modalities = {summary.case: summary.descriptor.modality for summary in labeled_summaries if summary.descriptor}
    ct_cases = [case for case, modality in modalities.items() if modality.is_ct]
    non_ct_cases = [case for case, modality in modalities.items() if modality.is_ct is False or modality.is_likely_mr]
    message = Message(
        "The labeled scans differ in modality. CT in Hounsfield units: {ct_scans}. "
        "Not in Hounsfield units: {non_ct_scans}. {hint}",
        ct_scans=format_truncated_list([case.source.description for case in ct_cases]),
        non_ct_scans=format_truncated_list([case.source.description for case in non_ct_cases]),
        hint=ErrorHint.SPECIFY_MODALITY,
    )
    case_name = min(ct_cases, non_ct_cases, key=len)[0].name
    other_case_names = tuple(summary.case.name for summary in labeled_summaries if summary.case.name != case_name)
    return Finding("modality", "error", message, case_name, list_option_choices("modality"), other_case_names)
