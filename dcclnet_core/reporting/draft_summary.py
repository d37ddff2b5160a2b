"""Find and describe the labels of a run that are a model's unedited drafts."""

from dcclnet_core.data.draft_detection import has_draft_label
from dcclnet_core.data.run_config_loader import load_run_config
from dcclnet_core.schemas.cases import Role
from dcclnet_core.storage.run_directory import RunDirectory


def find_draft_cases(run: RunDirectory) -> dict[str, Role]:
    """Find the cases whose label is an unedited draft.

    If the run recorded a label's draft status when it started, that status is used. Any other label is read now.

    Args:
        run: The run whose cases are examined.

    Returns:
        The role of each such case, by case name.
    """
    recorded_statuses = {
        name: summary.get("unedited_draft") for name, summary in run.read_case_summaries().items() if summary["label"]
    }
    draft_roles = {}
    for case in load_run_config(run).dataset.exclude_role(Role.IGNORED).cases:
        is_draft = recorded_statuses.get(case.name)
        if is_draft is None:
            is_draft = has_draft_label(case)
        if is_draft:
            draft_roles[case.name] = case.role
    return draft_roles


def describe_draft_labels(draft_count: int) -> str:
    """Return a sentence stating that `draft_count` training labels were drafts, or an empty string if it is 0."""
    if not draft_count:
        return ""
    subject = "1 was a model's draft" if draft_count == 1 else f"{draft_count} were a model's drafts"
    return f"Of the training labels, {subject}, accepted unedited; no such draft served as a reference for scores."
