"""The stored scores of a run on held-out cases, with their sample size, spread and suspected label errors."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean, median, stdev

from dcclnet_core.schemas.cases import Case, Dataset, Role, format_patient_count
from dcclnet_core.schemas.filenames import normalize_name
from dcclnet_core.schemas.scores import CaseScore, Evaluation
from dcclnet_core.storage.change_detection.input_files import is_case_unavailable
from dcclnet_core.storage.change_detection.input_records import InputRecord
from dcclnet_core.storage.migrations import migrate
from dcclnet_core.storage.run_config import RunConfig
from dcclnet_core.storage.run_directory import SCORE_KINDS, RunDirectory, ScoreKind
from dcclnet_core.utils.codec import decode, encode, stored_keys
from dcclnet_core.utils.formatting import format_count

# A case is an outlier if its Dice is below the median by more than both of these margins.
_OUTLIER_MIN_DICE_GAP = 0.15
_OUTLIER_STANDARD_DEVIATIONS = 3
_MAD_TO_STANDARD_DEVIATION = 1.48  # the scale factor of the median absolute deviation for a normal distribution
_CAVEATS = {
    "test": "",
    "validation": " These scans chose the weights, so that is optimistic.",
    "cross-validation": " Each fold had fewer patients than the model itself.",
}
_INPUT_ROLES = {
    "test": (Role.TEST,),
    "validation": (Role.VALIDATION,),
    "cross-validation": (Role.LABELED, Role.UNLABELED),
}
OUTDATED_CROSS_VALIDATION_NOTE = "The cross-validation is not shown, because a scan or label has changed since."
REPEAT_CROSS_VALIDATION_HINT = "Repeat it with assess --cross-validate."


@stored_keys("name", "patient", case_hash="fingerprint", label_error="fault", image_base64="picture")
@dataclass(frozen=True)
class ScoredCase:
    """The identity, suspected label error and preview image of one scored case."""

    name: str
    patient: str
    case_hash: str = ""
    """The hash of the case's scan and label."""
    label_error: str = ""
    """A description of the suspected label error, or an empty string."""
    image_base64: str = ""
    """A Base64-encoded JPEG preview. It is stored only for the example cases."""


@dataclass(frozen=True)
class EvaluationSummary:
    """The test, validation or cross-validation scores of a run, with a record of the inputs that produced them."""

    kind: ScoreKind
    evaluation: Evaluation
    cases: tuple[ScoredCase, ...]
    fold_count: int = 0
    inputs: InputRecord = field(default_factory=InputRecord)
    is_verified: bool = True
    """False if an input is missing, or was modified and has not been compared since. `load_all` sets it."""
    outdated_case_names: tuple[str, ...] = ()
    """The cases whose scan or label may differ from what was scored. No warning is given about their labels."""

    @classmethod
    def load(cls, run: RunDirectory, kind: ScoreKind, path: Path | None = None) -> "EvaluationSummary":
        """Load scores as they were stored, without verifying their inputs. To display scores, use `load_all`.

        Args:
            run: The run directory.
            kind: The kind of scores.
            path: The file to read, or None for the run's file of that kind.

        Returns:
            The summary.

        Raises:
            InputError: The file is corrupt, or has a newer format.
        """
        with run.open_record(path or run.get_scores_path(kind)) as stored:
            content = migrate("scores", stored)
            scores = tuple(decode(CaseScore, score) for score in content["scores"])
            cases = tuple(decode(ScoredCase, case) for case in content["cases"])
            evaluation = Evaluation(scores, content["unit"], content["one_way_asd"], tuple(content["notes"]))
            return cls(kind, evaluation, cases, content["folds"], decode(InputRecord, content["inputs"]))

    @classmethod
    def load_all(cls, run: RunDirectory) -> list["EvaluationSummary"]:
        """Load the scores of a run's current model.

        Args:
            run: The run directory.

        Returns:
            The summaries in the order of `SCORE_KINDS`. Each one whose inputs cannot be verified has a note saying so.

        Raises:
            InputError: A stored file is corrupt, or has a newer format.
        """
        summaries = [cls.load(run, kind) for kind in SCORE_KINDS if run.get_scores_path(kind).exists()]
        if not summaries:
            return []
        dataset = RunConfig.load_metadata(run).dataset
        return [
            summary._mark_unverified(dataset)
            for summary in summaries
            if not summary.inputs.is_from_other_model(run.model_path)
        ]

    @classmethod
    def load_preferred(cls, run: RunDirectory) -> "EvaluationSummary | None":
        """Return the first, most reliable summary of `load_all` for `run`, or None if there are no scores."""
        return next(iter(cls.load_all(run)), None)

    def save(self, run: RunDirectory) -> None:
        """Write the summary into `run`, with preview images only for the example cases."""
        example_cases = self.example_cases.values()
        cases = [encode(case if case in example_cases else replace(case, image_base64="")) for case in self.cases]
        content = {"cases": cases, "folds": self.fold_count, "inputs": encode(self.inputs)}
        run.write_record(run.get_scores_path(self.kind), self.evaluation.to_json() | content)

    def select_input_cases(self, dataset: Dataset) -> list[Case]:
        """Return the cases of `dataset` that the scores depend on. For cross-validation, only those in its folds."""
        cases = select_scored_cases(dataset, self.kind)
        return [case for case in cases if self.kind != "cross-validation" or case.name in self.inputs.cases]

    def _mark_unverified(self, dataset: Dataset) -> "EvaluationSummary":
        cases = self.select_input_cases(dataset)
        records = self.inputs.cases
        recorded_cases = [case for case in cases if case.name in records and records[case.name].signature]
        missing_cases = [
            case for case in recorded_cases if is_case_unavailable(case) or not records[case.name].is_readable
        ]
        modified_cases = self.inputs.find_modified_cases(cases)
        if modified_cases:
            count_text = format_count(len(modified_cases), "scan")
            note = f"These scores may be outdated: the files of {count_text} have not been compared with them."
        elif missing_cases:
            count_text = format_count(len(missing_cases), "scan")
            note = f"These scores could not be verified: the files of {count_text} are missing or unreadable."
        else:
            return self
        return replace(
            self,
            evaluation=replace(self.evaluation, notes=(*self.evaluation.notes, note)),
            is_verified=False,
            outdated_case_names=tuple(case.name for case in modified_cases),
        )

    @cached_property
    def dice(self) -> dict[str, float]:
        """Return each case's mean Dice over its classes, by case name."""
        return self._compute_case_dice(self._get_class_names())

    @property
    def example_cases(self) -> dict[str, ScoredCase]:
        """Return the best, median and worst case by Dice, by title. Each case appears at most once."""
        ranked_cases = sorted(self.cases, key=lambda case: self.dice[case.name])
        if len(ranked_cases) > 1:
            # With two cases, the index of the median is that of the best, which takes precedence.
            titles_by_index = {len(ranked_cases) // 2: "Median"} | {0: "Worst", len(ranked_cases) - 1: "Best"}
        else:
            titles_by_index = {0: "Only case"}
        return {titles_by_index[index]: ranked_cases[index] for index in sorted(titles_by_index, reverse=True)}

    @property
    def suspects(self) -> list[ScoredCase]:
        """Return the cases with a suspected label error, then the Dice outliers, each by ascending Dice."""
        median_dice = median(self.dice.values())
        deviation = _MAD_TO_STANDARD_DEVIATION * median(abs(dice - median_dice) for dice in self.dice.values())
        threshold = median_dice - max(_OUTLIER_MIN_DICE_GAP, _OUTLIER_STANDARD_DEVIATIONS * deviation)
        suspect_cases = [
            case
            for case in self.cases
            if (case.label_error or self.dice[case.name] < threshold) and case.name not in self.outdated_case_names
        ]
        return sorted(suspect_cases, key=lambda case: (not case.label_error, self.dice[case.name]))

    @property
    def dice_text(self) -> str:
        """Format the mean of the class means, as `evaluate` reports it, with the standard deviation over scans."""
        spread = f" ± {stdev(self.dice.values()):.2f}" if len(self.dice) > 1 else ""
        noun = "cross-validated scan" if self.fold_count else f"{self.kind} scan"
        return f"{self.evaluation.mean.dice:.2f}{spread} on {format_count(len(self.cases), noun)}"

    @property
    def dice_text_with_status(self) -> str:
        """Return `dice_text`, marked if it is not verified, for displays that omit the notes."""
        return self.dice_text if self.is_verified else f"{self.dice_text} (not verified)"

    @property
    def patient_count_text(self) -> str:
        """Format the number of scored patients, as in `3 patients`."""
        return format_patient_count(case.patient for case in self.cases)

    @property
    def summary(self) -> str:
        """Return a paragraph with the mean Dice, its range, the class means, any caveat and the notes."""
        dice = self.dice.values()
        spread = f"from {min(dice):.2f} to {max(dice):.2f}" if len(dice) > 1 else "so its spread is unknown"
        class_means_text = ", ".join(f"{name} {score.dice:.2f}" for name, score in self.evaluation.class_means.items())
        headline = f"Dice {self.dice_text} of {self.patient_count_text}, {spread} ({class_means_text})."
        return " ".join((headline + _CAVEATS[self.kind], *self.evaluation.notes))

    def format_label_warning(self, case: ScoredCase, display_name: str = "") -> str:
        """Return the warning that `case` may have a label error, under `display_name` if that is not empty."""
        cause = case.label_error or "it disagrees with the model far more than the others do"
        return f"{display_name or case.name} may be mislabeled (Dice {self.dice[case.name]:.2f}): {cause}."

    def format_dice_change(self, baseline: "EvaluationSummary") -> str:
        """Format the paired Dice difference from an earlier summary.

        Args:
            baseline: The summary to compare with. Only shared classes and test scans with identical labels count.

        Returns:
            The mean difference, its standard deviation and the number of improved scans, or an empty string if the
            summaries share no test scan.
        """
        if self.kind != "test" or baseline.kind != "test":
            return ""
        shared_classes = self._get_class_names() & baseline._get_class_names()
        current_dice = self._compute_dice_by_case_hash(shared_classes)
        baseline_dice = baseline._compute_dice_by_case_hash(shared_classes)
        differences = [
            dice - baseline_dice[case_hash] for case_hash, dice in current_dice.items() if case_hash in baseline_dice
        ]
        if not differences:
            return ""
        spread = f" ± {stdev(differences):.3f}" if len(differences) > 1 else ""
        improved_count = sum(difference > 0 for difference in differences)
        count_text = format_count(len(differences), "shared test scan")
        text = f"{fmean(differences):+.3f}{spread}, better on {improved_count} of {count_text}"
        return text if self.is_verified and baseline.is_verified else f"{text} (not verified)"

    def _get_class_names(self) -> set[str]:
        return {normalize_name(score.structure) for score in self.evaluation.scores}

    def _compute_dice_by_case_hash(self, classes: Collection[str]) -> dict[str, float]:
        dice = self._compute_case_dice(classes)
        return {case.case_hash: dice[case.name] for case in self.cases if case.case_hash and case.name in dice}

    def _compute_case_dice(self, classes: Collection[str]) -> dict[str, float]:
        scores_by_case: dict[str, list[float]] = {}
        for score in self.evaluation.scores:
            if normalize_name(score.structure) in classes:
                scores_by_case.setdefault(score.case, []).append(score.dice)
        return {name: fmean(scores) for name, scores in scores_by_case.items()}


def select_scored_cases(dataset: Dataset, kind: ScoreKind) -> list[Case]:
    """Return the cases of `dataset` from which scores of `kind` can be computed."""
    return [case for case in dataset.cases if case.role in _INPUT_ROLES[kind]]


def get_outdated_notes(run: RunDirectory, hint: str = REPEAT_CROSS_VALIDATION_HINT) -> list[str]:
    """Return a note, which ends with `hint`, if the cross-validation of `run` was discarded as outdated."""
    return [f"{OUTDATED_CROSS_VALIDATION_NOTE} {hint}"] if run.outdated_cross_validation_path.exists() else []


def format_dice_changes_by_round(summaries: Sequence[EvaluationSummary | None]) -> list[str]:
    """Format each round's Dice change from the latest earlier round that it can be compared with.

    Args:
        summaries: The summary of each round, oldest first, with None for a round without scores.

    Returns:
        The result of `format_dice_change` for each round, or an empty string if there is no such earlier round.
    """
    return [
        _format_latest_dice_change(summary, summaries[:round_index]) if summary else ""
        for round_index, summary in enumerate(summaries)
    ]


def _format_latest_dice_change(summary: EvaluationSummary, baselines: Sequence[EvaluationSummary | None]) -> str:
    for baseline in filter(None, reversed(baselines)):
        if text := summary.format_dice_change(baseline):
            return text
    return ""
