"""Track the patients that a run and its ancestors used, so that test patients stay held out across rounds."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from dcclnet_core.data.case_summary import CaseSummary
from dcclnet_core.data.duplicate_detection import group_overlapping_digests
from dcclnet_core.data.similarity.signatures import compute_keypoint_signature, decode_signature, encode_signature
from dcclnet_core.errors import InputError
from dcclnet_core.io.image_reader import Volume
from dcclnet_core.messages import Message
from dcclnet_core.schemas.cases import Dataset, Role
from dcclnet_core.schemas.error_hints import ErrorHint
from dcclnet_core.schemas.events import Finding
from dcclnet_core.schemas.filenames import normalize_name
from dcclnet_core.storage.project import RELEASE_CHOICE_KEY, Lineage, ScanDigestsByPatient
from dcclnet_core.utils.formatting import format_truncated_list

_CopyGroups = Mapping[str, str]
"""Maps the digest of each current scan, and of each stored scan that overlaps one, to the key of its copy group."""
_SHORT_DIGEST_LENGTH = 16


def create_lineage(
    run_directory: str, summaries: Sequence[CaseSummary], previous_rounds: Sequence[Lineage], parent: Lineage | None
) -> Lineage:
    """Record the patients and scan signatures of a run, together with those that it inherits.

    Args:
        run_directory: The path that identifies the run.
        summaries: The run's cases. Unusable scans are omitted.
        previous_rounds: The earlier rounds. Those of the same study contribute their test patients.
        parent: The lineage of the warm-start model, which contributes its training and validation patients, or None.

    Returns:
        The lineage to store with the run.
    """

    def collect_patients(*roles: Role) -> list[ScanDigestsByPatient]:
        return [
            {normalize_name(summary.case.patient): [_get_short_digest(summary)]}
            for summary in summaries
            if summary.grid and summary.case.role in roles
        ]

    parent_lineage = parent or Lineage(run_directory, {}, {}, {})
    copy_groups = _group_copies(summaries, previous_rounds)
    previous_held_out = [
        previous_round.held_out_patients
        for previous_round in previous_rounds
        if _is_same_study(previous_round, copy_groups, parent)
    ]
    lineage = Lineage(
        run_directory,
        training_patients=_merge_patients(
            parent_lineage.training_patients, *collect_patients(Role.LABELED, Role.UNLABELED)
        ),
        validation_patients=_merge_patients(parent_lineage.validation_patients, *collect_patients(Role.VALIDATION)),
        held_out_patients=_merge_patients(*previous_held_out, *collect_patients(Role.TEST)),
    )
    signatures = _merge_signatures([*previous_rounds, parent_lineage])
    signatures |= {
        _get_short_digest(summary): encode_signature(summary.signature) for summary in summaries if summary.grid
    }
    return replace(
        lineage, signatures={digest: signatures[digest] for digest in _list_digests(lineage) if digest in signatures}
    )


def enforce_held_out_patients(
    summaries: Sequence[CaseSummary], previous_rounds: Sequence[Lineage], parent: Lineage | None
) -> tuple[list[CaseSummary], list[Finding]]:
    """Assign the test role to every scan of a patient who was a test patient in an earlier round.

    Args:
        summaries: The current cases.
        previous_rounds: The earlier rounds. Only `parent` and rounds that share a scan with `summaries` apply.
        parent: The lineage of the warm-start model, or None.

    Returns:
        `summaries` with the enforced roles, and a warning for each case whose role changed.
    """
    copy_groups = _group_copies(summaries, previous_rounds)
    related_rounds = [lineage for lineage in previous_rounds if _is_same_study(lineage, copy_groups, parent)]
    held_out_patients = _merge_patients(
        *(_match_patients(lineage.held_out_patients, summaries, copy_groups) for lineage in related_rounds)
    )
    updated_summaries = []
    findings = []
    for summary in summaries:
        case = summary.case
        digests = held_out_patients.get(normalize_name(case.patient))
        if digests and case.role is not Role.TEST:
            message = Message(
                "{scan} is excluded from training, as patient {patient} was held out for testing in an earlier round. "
                "{hint}",
                scan=case.source.description,
                patient=case.patient,
                hint=ErrorHint.RELEASE_HELD_OUT_PATIENT,
            )
            release_choice = f"{RELEASE_CHOICE_KEY}={','.join(digests)}"
            findings.append(Finding("set-aside", "warning", message, case.name, (release_choice,)))
            summary = replace(summary, case=replace(case, role=Role.TEST), findings=())
        updated_summaries.append(summary)
    return updated_summaries, findings


def apply_held_out_roles(dataset: Dataset, summaries: Sequence[CaseSummary], *, unlabeled_role: Role) -> Dataset:
    """Copy the role changes of `enforce_held_out_patients` to a dataset.

    Args:
        dataset: The dataset that was checked.
        summaries: Its case summaries, with the enforced roles.
        unlabeled_role: The role for a newly held-out case that has no label.

    Returns:
        The dataset with the new roles, in the same case order.
    """
    test_case_names = {summary.case.name for summary in summaries if summary.case.role is Role.TEST}
    cases = []
    for case in dataset.cases:
        if case.name in test_case_names and case.role is not Role.TEST:
            case = replace(case, role=Role.TEST if case.label_path else unlabeled_role)
        cases.append(case)
    return replace(dataset, cases=tuple(cases))


def find_warm_start_leakage(summaries: Sequence[CaseSummary], parent: Lineage) -> Iterator[Finding]:
    """Find held-out patients that the warm-start model has seen. Their data would leak through its weights.

    Args:
        summaries: The current cases.
        parent: The lineage of the warm-start model.

    Yields:
        An error for test patients that it trained or validated on, and one for validation patients that it trained on.
    """
    copy_groups = _group_copies(summaries, [parent])
    for role, seen_patients in (
        (Role.TEST, _merge_patients(parent.training_patients, parent.validation_patients)),
        (Role.VALIDATION, parent.training_patients),
    ):
        matched_patients = _match_patients(seen_patients, summaries, copy_groups)
        leaked_cases = [
            summary.case
            for summary in summaries
            if summary.case.role is role and normalize_name(summary.case.patient) in matched_patients
        ]
        if leaked_cases:
            message = Message(
                "The model to start from has seen the {role} patients {patients}, which would inflate the scores. "
                "{hint}",
                role=role.value,
                patients=format_truncated_list(list(dict.fromkeys(case.patient for case in leaked_cases))),
                hint=ErrorHint.AVOID_WARM_START_LEAKAGE,
            )
            yield Finding("seen-by-earlier-model", "error", message, leaked_cases[0].name)


def require_unseen_scan(summary: CaseSummary, scan: Volume, lineage: Lineage) -> None:
    """Verify that a held-out scan has not been replaced, since training, by one that the model has seen.

    Args:
        summary: The current summary of a test or validation case.
        scan: The current voxels of that case.
        lineage: The lineage that was recorded for the model.

    Raises:
        InputError: The scan differs from the recorded one, and `find_warm_start_leakage` reports it.
    """
    recorded_patients = lineage.held_out_patients if summary.case.role is Role.TEST else lineage.validation_patients
    if _get_short_digest(summary) in recorded_patients.get(normalize_name(summary.case.patient), ()):
        return
    if any(find_warm_start_leakage([replace(summary, signature=compute_keypoint_signature(scan))], lineage)):
        raise InputError(
            "held-out-scan-replaced",
            "{scan} now contains a copy of a scan that the model has seen. Restore the file.",
            scan=summary.case.source.description,
        )


def _get_short_digest(summary: CaseSummary) -> str:
    return summary.scan_digest[:_SHORT_DIGEST_LENGTH]


def _list_digests(lineage: Lineage) -> list[str]:
    splits = (lineage.training_patients, lineage.validation_patients, lineage.held_out_patients)
    return [digest for patients in splits for digests in patients.values() for digest in digests]


def _merge_signatures(lineages: Iterable[Lineage]) -> dict[str, str]:
    return {digest: text for lineage in lineages for digest, text in lineage.signatures.items()}


def _group_copies(summaries: Sequence[CaseSummary], lineages: Sequence[Lineage]) -> _CopyGroups:
    """Match `summaries` with the scans of `lineages`. A scan stored without a signature matches only by digest."""
    if not lineages:
        return {}
    current_signatures = {_get_short_digest(summary): summary.signature for summary in summaries if summary.grid}
    stored_signatures = {digest: decode_signature(text) for digest, text in _merge_signatures(lineages).items()}
    copy_groups = group_overlapping_digests(
        stored_signatures | current_signatures,
        {_get_short_digest(summary): summary.case.source for summary in summaries if summary.grid},
    )
    return {
        digest: group[0] for group in copy_groups if not current_signatures.keys().isdisjoint(group) for digest in group
    }


def _is_same_study(previous_round: Lineage, copy_groups: _CopyGroups, parent: Lineage | None) -> bool:
    """Return whether patient names are comparable with `previous_round`. Unrelated studies reuse `patient001`."""
    if parent and previous_round.run_directory == parent.run_directory:
        return True
    return any(digest in copy_groups for digest in _list_digests(previous_round))


def _match_patients(
    previous_patients: ScanDigestsByPatient, summaries: Sequence[CaseSummary], copy_groups: _CopyGroups
) -> ScanDigestsByPatient:
    """Return the `previous_patients` that match a case by scan, copy or name, keyed by their current names."""
    patients_by_group = defaultdict(set)
    for patient, digests in previous_patients.items():
        for digest in digests:
            if digest in copy_groups:
                patients_by_group[copy_groups[digest]].add(patient)
    matches = []
    for summary in summaries:
        current_name = normalize_name(summary.case.patient)
        group_key = copy_groups.get(_get_short_digest(summary), "")
        for previous_name in (*patients_by_group.get(group_key, ()), current_name):
            if previous_name in previous_patients:
                matches.append({current_name: previous_patients[previous_name]})
    return _merge_patients(*matches)


def _merge_patients(*mappings: ScanDigestsByPatient) -> ScanDigestsByPatient:
    digests_by_patient: dict[str, set[str]] = defaultdict(set)
    for mapping in mappings:
        for patient, digests in mapping.items():
            digests_by_patient[patient].update(digests)
    return {patient: sorted(digests) for patient, digests in digests_by_patient.items()}
