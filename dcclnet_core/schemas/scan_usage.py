"""Counts of the scans and patients that a model was trained on, and the semi-supervised methods that it used."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dcclnet_core.utils.codec import decode, stored_keys
from dcclnet_core.utils.formatting import format_count, join_with_and


@stored_keys(
    "parts",
    labeled_scan_count="labelled_scans",
    labeled_patient_count="labelled_patients",
    unlabeled_scan_count="unlabelled_scans",
    unlabeled_patient_count="unlabelled_patients",
    validation_scan_count="validation_scans",
    validation_patient_count="validation_patients",
    listed_unlabeled_scan_count="listed_unlabelled_scans",
)
@dataclass(frozen=True)
class ScanUsage:
    """The data that contributed to a model's weights. It contains no names or identifiers.

    A scan counts if it was in a batch before the selected step, or if it was used for validation.
    """

    labeled_scan_count: int
    labeled_patient_count: int
    unlabeled_scan_count: int
    unlabeled_patient_count: int
    validation_scan_count: int
    validation_patient_count: int
    listed_unlabeled_scan_count: int
    """The number of unlabeled scans in the dataset, whether or not they were used."""
    parts: tuple[str, ...]
    """The names of the semi-supervised methods through which unlabeled scans contributed to the loss."""

    @classmethod
    def from_json(cls, stored: Mapping[str, Any] | None) -> "ScanUsage | None":
        """Decode `stored`, or return None for a run that began before format 5, which did not record it."""
        return decode(cls, stored) if stored else None

    def __str__(self) -> str:
        labeled_text = format_count(self.labeled_scan_count, "labeled scan")
        listed_text = format_count(self.listed_unlabeled_scan_count, "unlabeled scan")
        if self.unlabeled_scan_count:
            unlabeled_text = f"{self.unlabeled_scan_count} of {listed_text}"
            return f"It learned from {labeled_text} and, through {join_with_and(self.parts)}, from {unlabeled_text}."
        if self.listed_unlabeled_scan_count:
            return f"It learned from {labeled_text}, and from none of the {listed_text}."
        return f"It learned from {labeled_text} alone."
