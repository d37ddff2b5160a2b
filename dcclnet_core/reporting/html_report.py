"""Write a run's training report: a self-contained HTML file, rendered by Jinja2 from `templates/`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from dcclnet_core.data.run_config_loader import load_run_config
from dcclnet_core.planning.plan import Plan
from dcclnet_core.reporting.draft_summary import describe_draft_labels, find_draft_cases
from dcclnet_core.reporting.methods_text import format_cohort_size, format_methods_paragraph
from dcclnet_core.schemas.cases import Case, Role
from dcclnet_core.schemas.filenames import normalize_name
from dcclnet_core.schemas.label_classes import get_class_colors
from dcclnet_core.schemas.scan_usage import ScanUsage
from dcclnet_core.storage.evaluation_summary import EvaluationSummary, get_outdated_notes
from dcclnet_core.storage.model_metadata import read_model_metadata
from dcclnet_core.storage.run_directory import RunDirectory
from dcclnet_core.utils.atomic_io import read_json_lines, write_bytes_atomically

_TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
_DEFAULT_CLASS_COLOR = (0, 0, 0)
_ROLE_TITLES = {Role.LABELED: "Labeled", Role.UNLABELED: "Unlabeled", Role.VALIDATION: "Validation", Role.TEST: "Test"}


@dataclass(frozen=True)
class _ClassRow:
    """One row of a score table. The metrics are formatted as mean ± standard deviation."""

    name: str
    hex_color: str
    scan_count: int
    dice: str
    hd95: str
    asd: str
    miss_count: int
    false_detection_count: int


def write_report(run: RunDirectory, *, include_names: bool = False) -> None:
    """Write the HTML report of a run. It loads no external resource and contains no file path.

    An existing report with names is deleted first, because it would be outdated.

    Args:
        run: A run that has a model and a plan.
        include_names: Whether to write the report with case and patient names. By default, the anonymous report is
            written, in which cases and patients are numbered.

    Raises:
        InputError: A record of the run is unreadable.
    """
    run.named_report_path.unlink(missing_ok=True)
    html = _render_template("report.html.jinja", _create_context(run, include_names=include_names))
    path = run.named_report_path if include_names else run.report_path
    write_bytes_atomically(path, html.encode(errors="backslashreplace"))


def _render_template(template_name: str, context: Mapping[str, Any]) -> str:
    import jinja2  # Importing it at module level would delay the start of commands.

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATE_DIRECTORY),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(template_name).render(context)


def _create_context(run: RunDirectory, *, include_names: bool) -> dict[str, Any]:
    """Collect the variables of `report.html.jinja`."""
    plan = Plan.load(run)
    summaries = EvaluationSummary.load_all(run)
    training_metadata = read_model_metadata(run.model_path)["training"]
    cases = load_run_config(run).dataset.exclude_role(Role.IGNORED).cases
    display_names = {
        case.name: case.name if include_names else f"Case {number}" for number, case in enumerate(cases, 1)
    }
    cohort_sizes = _format_cohort_sizes(cases)
    draft_roles = find_draft_cases(run)
    losses, validation_dice = _read_training_curves(run)
    return {
        "include_names": include_names,
        "display_names": display_names,
        "unscored_case_names": [display_names[name] for name, role in draft_roles.items() if role is Role.TEST],
        "is_undertrained": training_metadata.get("undertrained"),
        "is_finished": training_metadata.get("finished"),
        "outdated_notes": get_outdated_notes(run),
        "summaries": summaries,
        "class_rows_by_kind": {summary.kind: _create_class_rows(summary, plan) for summary in summaries},
        "cohort_rows": [(_ROLE_TITLES[role], size) for role, size in cohort_sizes.items()],
        "draft_statement": describe_draft_labels(sum(role is Role.LABELED for role in draft_roles.values())),
        "case_rows": _create_case_rows(run, cases, display_names, draft_roles, include_names=include_names),
        "plan_lines": str(plan).removeprefix("Plan: ").splitlines(),
        "usage": ScanUsage.from_json(training_metadata.get("usage")),
        "losses": losses,
        "validation_dice": validation_dice,
        "methods_paragraph": format_methods_paragraph(plan, training_metadata, cohort_sizes, summaries),
    }


def _format_cohort_sizes(cases: Sequence[Case]) -> dict[Role, str]:
    cohort_sizes = {}
    for role in Role:
        patients = [normalize_name(case.patient) for case in cases if case.role is role]
        if patients:
            cohort_sizes[role] = format_cohort_size(scan_count=len(patients), patient_count=len(set(patients)))
    return cohort_sizes


def _create_class_rows(summary: EvaluationSummary, plan: Plan) -> list[_ClassRow]:
    class_names = [label_class.display_name for label_class in plan.classes]
    colors = dict(zip(class_names, get_class_colors(plan.classes), strict=True))
    rows = []
    for name, mean in summary.evaluation.class_means.items():
        class_scores = [score for score in summary.evaluation.scores if score.structure == name]
        detected_scores = [score for score in class_scores if not score.empty_side]
        rgb = colors.get(name, _DEFAULT_CLASS_COLOR)[:3]
        rows.append(
            _ClassRow(
                name=name,
                hex_color="".join(f"{round(255 * component):02x}" for component in rgb),
                scan_count=len(class_scores),
                dice=_format_mean_and_deviation([score.dice for score in class_scores], decimal_count=3),
                hd95=_format_mean_and_deviation([score.hd95 for score in detected_scores], decimal_count=1),
                asd=_format_mean_and_deviation([score.asd for score in detected_scores], decimal_count=1),
                miss_count=mean.miss_count,
                false_detection_count=mean.false_detection_count,
            )
        )
    return rows


def _format_mean_and_deviation(values: Sequence[float], decimal_count: int) -> str:
    if not values:
        return "-"
    mean = f"{fmean(values):.{decimal_count}f}"
    return f"{mean} ± {stdev(values):.{decimal_count}f}" if len(values) > 1 else mean


def _create_case_rows(
    run: RunDirectory,
    cases: Sequence[Case],
    display_names: Mapping[str, str],
    draft_case_names: Collection[str],
    *,
    include_names: bool,
) -> list[tuple[str, ...]]:
    """Return the name, patient, role, size, spacing and note of each case."""
    stored_summaries = run.read_case_summaries()  # It is empty before run format 3.
    patient_names: dict[str, str] = {}
    rows: list[tuple[str, ...]] = []
    for case in cases:
        new_patient_name = case.patient if include_names else f"Patient {len(patient_names) + 1}"
        patient_name = patient_names.setdefault(normalize_name(case.patient), new_patient_name)
        stored_summary = stored_summaries.get(case.name, {})
        size = "x".join(str(voxel_count) for voxel_count in stored_summary.get("size") or ())
        spacing = "x".join(f"{length:.3g}" for length in stored_summary.get("spacing") or ())
        note = "Unedited draft" if case.name in draft_case_names else ""
        rows.append((display_names[case.name], patient_name, _ROLE_TITLES[case.role], size, spacing, note))
    return rows


def _read_training_curves(run: RunDirectory) -> tuple[dict[int, float], dict[int, float]]:
    """Return the total loss and the validation Dice, each by step, from the run's event log."""
    losses = {}
    validation_dice = {}
    for event in read_json_lines(run.events_path):
        if event["kind"] == "progress":
            losses[event["step"]] = event["losses"]["total"]
        elif event["kind"] == "validation":
            validation_dice[event["step"]] = event["dice"]
    return losses, validation_dice
