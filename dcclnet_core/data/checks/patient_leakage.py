"""Find patients and copies of scans that occur in more than one of training, validation and test."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from dcclnet_core.data.case_summary import CaseSummary
from dcclnet_core.data.duplicate_detection import find_copy_groups
from dcclnet_core.messages import Message
from dcclnet_core.schemas.cases import Case
from dcclnet_core.schemas.error_hints import ErrorHint
from dcclnet_core.schemas.events import Finding
from dcclnet_core.schemas.filenames import normalize_name
from dcclnet_core.utils.formatting import format_truncated_list


def find_data_leakage(summaries: Sequence[CaseSummary]) -> Iterator[Finding]:
    """Find patients and duplicate scans that are shared between training, validation and test.

    Args:
        summaries: The results of `summarize_case` for readable scans.

    Yields:
        An error for each patient or copy in several splits. Copies within one split, and scans that share only their
        noise, give warnings.
    """
    yield from _find_shared_patients(summary.case for summary in summaries)
    groups, shared_noise_cases = find_copy_groups(summaries)
    if _count_patients(shared_noise_cases) > 1:
        yield _create_shared_noise_finding(shared_noise_cases)
    for group in groups:
        cases_by_digest = defaultdict(list)
        for summary in group:
            cases_by_digest[summary.scan_digest].append(summary.case)
        yield from (_create_duplicate_finding(cases) for cases in cases_by_digest.values() if len(cases) > 1)
        # Overlap between scans of one patient, or of patients that a duplicate already links, adds no information.
        group_cases = [summary.case for summary in group]
        if all(_count_patients(cases) < _count_patients(group_cases) for cases in cases_by_digest.values()):
            yield _create_overlap_finding(group_cases)


def _find_shared_patients(all_cases: Iterable[Case]) -> Iterator[Finding]:
    cases_by_patient = defaultdict(list)
    for case in all_cases:
        cases_by_patient[normalize_name(case.patient)].append(case)
    for cases in cases_by_patient.values():
        splits = {_get_split(case) for case in cases}
        if len(splits) > 1:
            message = Message(
                "Patient {patient} is in both {splits}, which would inflate the scores: {scans}. {hint}",
                patient=cases[0].patient,
                splits=" and ".join(sorted(splits)),
                scans=format_truncated_list([case.source.description for case in cases]),
                hint=ErrorHint.KEEP_PATIENT_IN_ONE_SPLIT,
            )
            yield Finding(
                "patient-on-both-sides", "error", message, cases[0].name, other_cases=_get_case_names(cases[1:])
            )


def _create_duplicate_finding(cases: Sequence[Case]) -> Finding:
    message = Message("These are the same scan: {scans}. Keep one.", scans=_format_cases(cases))
    return _create_copy_finding("duplicate-scan", message, cases)


def _create_overlap_finding(cases: Sequence[Case]) -> Finding:
    first_case = cases[0]

    def compare_with_first(case: Case) -> tuple[bool, bool]:
        is_same_split = _get_split(case) == _get_split(first_case)
        is_same_patient = _count_patients([first_case, case]) == 1
        return is_same_split, is_same_patient

    # The message truncates the list, so cases of another split or patient come first.
    ordered_cases = [first_case, *sorted(cases[1:], key=compare_with_first)]
    message = Message(
        "These scans share image content, as cropped, resampled or rescaled copies of one acquisition do: {scans}. "
        "Keep one, or assign them the same patient and keep them all in training, all in validation or all in test.",
        scans=_format_cases(ordered_cases),
    )
    return _create_copy_finding("overlapping-scans", message, ordered_cases)


def _create_shared_noise_finding(cases: Sequence[Case]) -> Finding:
    message = Message(
        "These scans have the same noise but different structures, as synthetic scans from one random seed do: "
        "{scans}. They are not treated as copies. If one is an edited copy of another, assign both the "
        "same patient.",
        scans=_format_cases(cases),
    )
    return Finding("shared-noise", "warning", message, cases[0].name, other_cases=_get_case_names(cases[1:]))


def _create_copy_finding(code: str, message: Message, cases: Sequence[Case]) -> Finding:
    """Create a finding for the second of `cases`, which is treated as the copy of the first."""
    crosses_splits = len(set(map(_get_split, cases))) > 1
    other_case_names = _get_case_names([cases[0], *cases[2:]])
    return Finding(code, "error" if crosses_splits else "warning", message, cases[1].name, other_cases=other_case_names)


def _get_split(case: Case) -> str:
    return "training" if case.role.is_training else case.role.value


def _count_patients(cases: Iterable[Case]) -> int:
    return len({normalize_name(case.patient) for case in cases})


def _format_cases(cases: Iterable[Case]) -> Message:
    return format_truncated_list(
        [Message("{scan} ({role})", scan=case.source.description, role=case.role.value) for case in cases]
    )


def _get_case_names(cases: Iterable[Case]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(case.name for case in cases))
