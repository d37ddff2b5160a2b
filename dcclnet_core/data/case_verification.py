"""Detect which cases changed since a derived file was written, reading only those whose files were modified."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from dcclnet_core.data.case_summary import CaseSummary, create_case_summary, read_case_labels
from dcclnet_core.errors import InputError
from dcclnet_core.io.scan_reader import read_scan_source
from dcclnet_core.schemas.cases import Case
from dcclnet_core.storage.change_detection.input_files import ChangeTokenCalculator, is_case_unavailable
from dcclnet_core.storage.change_detection.input_records import CaseRecord
from dcclnet_core.utils.parallel import map_in_parallel


@dataclass
class VerificationResult:
    """Classifies cases as unchanged, changed or unverified, and holds their updated records."""

    records: dict[str, CaseRecord] = field(default_factory=dict)
    """The records to store, by case name. The record of a changed case has no signature yet."""
    changed_cases: list[Case] = field(default_factory=list)
    """The cases that differ from their record, or have none."""
    unverified_cases: list[Case] = field(default_factory=list)
    """The cases whose scan is missing or unreadable. Their existing results remain valid."""

    def set_signature(self, name: str, signature: str) -> None:
        """Store `signature`, a result of `compute_case_signature`, in the record of the case `name`."""
        self.records[name] = replace(self.records[name], signature=signature)


def compute_case_signature(summary: CaseSummary) -> str:
    """Return a hash of the voxels, segments and geometry in `summary`. Saving a file again does not change it."""
    assert summary.grid
    # `scan_hash` quantizes the spacing to 0.1 mm, which would hide a small correction.
    spacing = [f"{spacing_mm:.5g}" for spacing_mm in sorted(summary.grid.spacing)]
    return hashlib.sha256(ascii((summary.case_hash, summary.scan_hash, spacing)).encode()).hexdigest()[:32]


def read_case_summary(case: Case) -> CaseSummary | None:
    """Read a case and compute its content hashes.

    Args:
        case: The case to read. If its label is unreadable, only the scan is summarized.

    Returns:
        The result of `create_case_summary`, or None if the scan cannot be read.
    """
    try:
        scan = read_scan_source(case.source)
    except InputError:
        return None
    try:
        return create_case_summary(case, scan, read_case_labels(case, scan))
    except InputError:
        return create_case_summary(case, scan, None)


def verify_cases(cases: Sequence[Case], stored_records: Mapping[str, CaseRecord]) -> VerificationResult:
    """Compare cases with their stored records: by change token first, and by content if the token differs.

    Args:
        cases: The current cases.
        stored_records: The records of an earlier verification, by case name.

    Returns:
        The updated records, and the cases that changed or could not be verified.
    """
    result = VerificationResult()
    token_calculator = ChangeTokenCalculator()
    modified_records = {}
    for case in cases:
        record = stored_records.get(case.name)
        if is_case_unavailable(case):
            result.unverified_cases.append(case)
            if record:
                result.records[case.name] = record
            continue
        # The token is computed before reading, so that a concurrent write is detected by the next verification.
        token = token_calculator.compute_token(case)
        if record and record.is_readable and record.change_token == token:
            result.records[case.name] = record
        elif record and record.signature:
            modified_records[case] = CaseRecord(token, record.signature)
        else:
            result.records[case.name] = CaseRecord(token)
            result.changed_cases.append(case)
    summaries = map_in_parallel(read_case_summary, modified_records)
    for (case, record), summary in zip(modified_records.items(), summaries, strict=True):
        if summary is None:
            result.records[case.name] = replace(record, is_readable=False)
            result.unverified_cases.append(case)
        elif compute_case_signature(summary) == record.signature:
            result.records[case.name] = record
        else:
            result.records[case.name] = CaseRecord(record.change_token)
            result.changed_cases.append(case)
    return result
