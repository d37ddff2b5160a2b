"""Segmentation scores (Dice, HD95 and ASD) per case and class, their means, and their text and JSON forms."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal

from dcclnet_core.schemas import events
from dcclnet_core.schemas.label_classes import LabelClass
from dcclnet_core.utils.codec import encode, stored_keys
from dcclnet_core.utils.formatting import format_count, format_table

AGREEMENT_NOTE = (
    "Every reference is a model's unedited draft. These figures are agreement between models, not accuracy."
)
_EMPTY_SIDE_REMARKS = {
    None: "",
    "prediction": "missed: empty prediction",
    "reference": "false detection: empty reference",
}


@stored_keys("dice", "hd95", "asd", "case", "structure", empty_side="empty")
@dataclass(frozen=True)
class CaseScore:
    """The scores of one class in one case."""

    dice: float
    hd95: float
    asd: float
    case: str
    structure: str
    empty_side: Literal["prediction", "reference"] | None
    """The side that lacks the structure. The distances are then the scan's diagonal, and are excluded from means."""


@stored_keys("dice", "hd95", "asd", "found_count", "miss_count", "false_detection_count")
@dataclass(frozen=True)
class MeanScore:
    """Mean scores over cases or classes, with detection counts."""

    dice: float
    """The mean over all structures, with 0 for each miss and each false detection."""
    hd95: float | None
    asd: float | None
    """Both distances are means over the detected structures, and are None if there are none."""
    found_count: int
    """The number of structures in both the prediction and the reference."""
    miss_count: int
    """The number of structures only in the reference."""
    false_detection_count: int
    """The number of structures only in the prediction."""

    @classmethod
    def from_cases(cls, scores: Sequence[CaseScore]) -> "MeanScore":
        """Return the mean of one or more per-case `scores`."""
        detected_scores = [score for score in scores if not score.empty_side]
        return cls(
            fmean(score.dice for score in scores),
            _compute_mean(score.hd95 for score in detected_scores),
            _compute_mean(score.asd for score in detected_scores),
            len(detected_scores),
            sum(score.empty_side == "prediction" for score in scores),
            sum(score.empty_side == "reference" for score in scores),
        )

    @classmethod
    def from_classes(cls, means: Sequence["MeanScore"]) -> "MeanScore":
        """Return the mean of the class `means`. A class that was never detected does not affect the distances."""
        return cls(
            fmean(mean.dice for mean in means),
            _compute_mean(mean.hd95 for mean in means),
            _compute_mean(mean.asd for mean in means),
            sum(mean.found_count for mean in means),
            sum(mean.miss_count for mean in means),
            sum(mean.false_detection_count for mean in means),
        )

    def describe_counts(self) -> str:
        """Return the counts of detected structures, misses and false detections as a phrase."""
        false_detections = format_count(self.false_detection_count, "false detection")
        return f"{self.found_count} found, {self.miss_count} missed, {false_detections}"


@dataclass(frozen=True)
class Evaluation:
    """The scores of a set of predictions against their references."""

    scores: tuple[CaseScore, ...]
    """One score per case and class, except where a class is in neither the prediction nor the reference."""
    unit: Literal["mm", "voxels"]
    one_way_asd: bool
    notes: tuple[str, ...] = ()
    measures: Literal["accuracy", "agreement"] = "accuracy"
    """The scores measure `agreement` if every reference is a model's unedited draft."""

    @property
    def class_means(self) -> dict[str, MeanScore]:
        """Return the mean over cases for each class, by class name."""
        return {
            structure: MeanScore.from_cases([score for score in self.scores if score.structure == structure])
            for structure in dict.fromkeys(score.structure for score in self.scores)
        }

    @property
    def mean(self) -> MeanScore:
        """Return the mean of the class means."""
        return MeanScore.from_classes(list(self.class_means.values()))

    def describe_distances(self) -> str:
        """Return a sentence with the mean HD95 and ASD, and the detection counts."""
        mean = self.mean
        if not mean.found_count:
            return f"No mean distances: {mean.describe_counts()}."
        distances = f"Mean HD95 {mean.hd95:.1f} {self.unit} and ASD {mean.asd:.1f} {self.unit}"
        return f"{distances} over the structures found: {mean.describe_counts()}."

    def to_json(self) -> dict[str, Any]:
        """Return the scores, their means and the notes as JSON data."""
        measures = {"measures": self.measures}
        return {
            "version": events.PROTOCOL_VERSION,
            "unit": self.unit,
            "one_way_asd": self.one_way_asd,
            "mean": encode(self.mean) | measures,
            "class_means": {structure: encode(score) | measures for structure, score in self.class_means.items()},
            "scores": [encode(score) for score in self.scores],
            "notes": self.notes,
        }

    def __str__(self) -> str:
        asd_title = "One-way ASD" if self.one_way_asd else "ASD"
        dice_title = "Agreement (Dice)" if self.measures == "agreement" else "Dice"
        header = ("Case", "Class", dice_title, f"HD95 ({self.unit})", f"{asd_title} ({self.unit})", "")
        rows = [
            (score.case, score.structure, *_format_cells(score), _EMPTY_SIDE_REMARKS[score.empty_side])
            for score in self.scores
        ]
        rows += [
            ("Mean", name, *_format_cells(mean), mean.describe_counts()) for name, mean in self.class_means.items()
        ]
        case_count = len({score.case for score in self.scores})
        rows.append(("Mean", "all", *_format_cells(self.mean), f"{self.mean.describe_counts()}; cases: {case_count}"))
        return "\n".join((format_table(header, rows), *(f"Note: {note}" for note in self.notes)))


def format_distance(distance: float | None, digit_count: int) -> str:
    """Format `distance` with `digit_count` decimals, or as `-` if it is None."""
    return "-" if distance is None else f"{distance:.{digit_count}f}"


def _format_cells(score: CaseScore | MeanScore) -> tuple[str, ...]:
    distances = (None, None) if isinstance(score, CaseScore) and score.empty_side else (score.hd95, score.asd)
    return f"{score.dice:.4f}", *(format_distance(distance, 2) for distance in distances)


def _compute_mean(values: Iterable[float | None]) -> float | None:
    defined_values = [value for value in values if value is not None]
    return fmean(defined_values) if defined_values else None


def format_assumed_classes_note(classes: Iterable[LabelClass]) -> str:
    """Return a note that lists the `classes` whose names were assumed for a label map's unnamed values."""
    assignments = ", ".join(f"{label_class.value} {label_class.name}" for label_class in classes)
    return f"Label values were taken to mean: {assignments}."
