"""Match relocated cases of a run older than format 5, which stored hashes of voxels but not of files."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from dcclnet_core.data.case_summary import CaseSummary
from dcclnet_core.data.case_verification import read_case_summary
from dcclnet_core.schemas.cases import Case
from dcclnet_core.storage.change_detection.input_files import (
    ChangeTokenCalculator,
    is_accessible,
    list_case_files,
    replace_case_paths,
)
from dcclnet_core.storage.change_detection.path_relocation import ContentMatcher, PathRebase, sample_evenly
from dcclnet_core.storage.run_directory import RunDirectory

_MAX_READ_CASE_COUNT = 8


def create_voxel_matcher(run: RunDirectory, cases: Sequence[Case]) -> ContentMatcher:
    """Create a matcher that compares a sample of cases with their hashes in `plan.json` and `data.json`.

    Args:
        run: The run directory that stores the hashes.
        cases: The run's cases, with the paths that it recorded.

    Returns:
        A function of recorded paths and a candidate rebase. It returns whether a rebased case has its stored hash.
    """
    case_hashes = {}
    if run.plan_path.exists():
        with run.open_record(run.plan_path) as plan_record:
            case_hashes = plan_record["fingerprints"]
    scan_hashes = {name: record.get("identity") for name, record in run.read_case_summaries().items()}

    def matches_stored_hashes(paths: Sequence[Path], rebase: PathRebase) -> bool:
        relocated_paths = {path for path in paths if is_accessible(rebase.apply(path))}
        if not relocated_paths:
            return False
        comparable_cases = [
            case
            for case in cases
            if (case.name in case_hashes and not relocated_paths.isdisjoint(list_case_files(case)))
            or (case.name in scan_hashes and case.image_path in relocated_paths)
        ]
        for case in sample_evenly(comparable_cases, _MAX_READ_CASE_COUNT):
            new_paths = {path: rebase.apply(path) for path in list_case_files(case)}
            accessible_paths = {path: new_path for path, new_path in new_paths.items() if is_accessible(new_path)}
            relocated_case = replace_case_paths(case, accessible_paths)
            summary = _read_cached_summary(relocated_case, ChangeTokenCalculator().compute_token(relocated_case))
            if summary:
                has_same_scan = case.image_path in relocated_paths and summary.scan_hash == scan_hashes.get(case.name)
                if has_same_scan or summary.case_hash == case_hashes.get(case.name):
                    return True
        return False

    return matches_stored_hashes


@lru_cache(maxsize=64)  # one command loads the run config several times
def _read_cached_summary(case: Case, change_token: str) -> CaseSummary | None:
    """Read `case`. `change_token` is only part of the cache key, so that a modified case is read again."""
    return read_case_summary(case)
