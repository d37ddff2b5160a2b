"""The dataset check's report, formatted as a text table or as JSON."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from dcclnet_core.data.case_summary import CaseSummary
from dcclnet_core.errors import InputError
from dcclnet_core.messages import Message, join_messages
from dcclnet_core.schemas import events
from dcclnet_core.schemas.cases import Role, format_patient_count
from dcclnet_core.schemas.label_classes import LabelClass, get_class_indices
from dcclnet_core.utils.codec import encode
from dcclnet_core.utils.formatting import format_table


@dataclass(frozen=True)
class DatasetReport:
    """Holds the case summaries, foreground classes and findings of a dataset check."""

    cases: tuple[CaseSummary, ...]
    classes: tuple[LabelClass, ...]
    findings: tuple[events.Finding, ...]

    @property
    def errors(self) -> list[events.Finding]:
        """The findings that block training."""
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def can_train(self) -> bool:
        """True if no finding is an error."""
        return not self.errors

    @property
    def summary(self) -> str:
        """One line with the number of usable scans and patients in each role, and the classes."""
        role_counts = []
        for role in Role:
            patients = [summary.case.patient for summary in self.cases if summary.grid and summary.case.role is role]
            if patients:
                role_counts.append(f"{len(patients)} {role} ({format_patient_count(patients)})")
        class_names = [
            f"{label_class.value} {label_class.name}" if label_class.name else str(label_class.value)
            for label_class in self.classes
        ]
        return f"Scans: {', '.join(role_counts) or 'none'}. Classes: {', '.join(class_names) or 'none'}."

    def to_json(self) -> dict[str, Any]:
        """Return the JSON report that `docs/files.md` describes, as a dictionary."""
        return {
            "version": events.PROTOCOL_VERSION,
            "can_train": self.can_train,
            "classes": [encode(label_class) for label_class in self.classes],
            "bare_values": sorted(
                {segment.value for summary in self.cases for segment in summary.segments if not segment.name}
            ),
            "cases": [self._encode_case(summary) for summary in self.cases],
            "findings": [encode(finding) for finding in self.findings],
        }

    def __str__(self) -> str:
        header = ("Case", "Patient", "Role", "Label", "Size", "Spacing (mm)", "Structures")
        table = format_table(header, [self._format_case_row(summary) for summary in self.cases])
        status_line = "Ready to train." if self.can_train else f"Errors that block training: {len(self.errors)}."
        return "\n".join((table, "", self.summary, *map(str, self.findings), status_line))

    def count_voxels_by_class(self, summary: CaseSummary) -> Counter[str]:
        """Return the nonzero voxel counts of `summary`, by class name or, without a class, by segment name."""
        voxel_counts: Counter[str] = Counter()
        class_indices = get_class_indices(summary.segments, self.classes)
        for segment, class_index, voxel_count in zip(
            summary.segments, class_indices, summary.segment_voxel_counts, strict=True
        ):
            name = self.classes[class_index - 1].display_name if class_index else segment.display_name
            voxel_counts[name] += voxel_count
        return +voxel_counts  # unary plus removes zero counts

    def _encode_case(self, summary: CaseSummary) -> dict[str, Any]:
        case = summary.case
        grid = summary.grid
        return {
            "name": case.name,
            "image": str(case.image_path),
            "label": str(case.label_path) if case.label_path else None,
            "unedited_draft": summary.is_unedited_draft,
            "patient": case.patient,
            "role": case.role.value,
            "identity": summary.scan_hash if grid else None,
            "fingerprint": summary.case_hash if summary.label_digest else None,
            "frame": case.frame_number,
            "sequences": summary.modality_count,
            "undrawn_slices": summary.unannotated_slice_count,
            "size": grid.size if grid else None,
            "spacing": grid.spacing if grid and grid.has_geometry else None,
            "voxels": dict(self.count_voxels_by_class(summary)),
        }

    def _format_case_row(self, summary: CaseSummary) -> tuple[str, ...]:
        case = summary.case
        grid = summary.grid
        label_name = case.label_path.name if case.label_path else "-"
        if summary.is_unedited_draft:
            label_name += " (unedited draft)"
        leading_cells = (case.name, case.patient, case.role.value, label_name)
        if grid is None:
            return (*leading_cells, "-", "-", "-")
        structures = [
            f"{name} {_format_volume(voxel_count * grid.voxel_volume_ml)} ml"
            if grid.has_geometry
            else f"{name} {voxel_count} voxels"
            for name, voxel_count in self.count_voxels_by_class(summary).items()
        ]
        spacing = "x".join(f"{spacing_mm:.3g}" for spacing_mm in grid.spacing) if grid.has_geometry else "-"
        size = "x".join(map(str, grid.size))
        if summary.modality_count > 1:
            size += f", {summary.modality_count} sequences"
        return (*leading_cells, size, spacing, ", ".join(structures) or "-")


def _format_volume(volume_ml: float) -> str:
    return f"{volume_ml:.1f}" if volume_ml >= 0.1 else f"{volume_ml:.2g}"


class InvalidDatasetError(InputError):
    """Reports the findings that block training, one per line. Each finding's message remains a parameter.

    Args:
        report: A report with at least one error. It is stored as the attribute `report`.
    """

    def __init__(self, report: DatasetReport) -> None:
        error_lines = [Message("Error: {message}", message=finding.message) for finding in report.errors]
        super().__init__(
            "invalid-dataset", "The data cannot be trained on yet.\n{errors}", errors=join_messages("\n", error_lines)
        )
        self.report = report
