"""Tracking of which scans contributed to the exported weights."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from dcclnet_core.data.cache import CachedCase
from dcclnet_core.inference.base import Inferer
from dcclnet_core.planning.plan import Plan
from dcclnet_core.planning.training_setup import TeacherKind
from dcclnet_core.schemas.cases import Case, Role
from dcclnet_core.schemas.filenames import normalize_name
from dcclnet_core.schemas.scan_usage import ScanUsage
from dcclnet_core.training.callbacks.base import Callback, StepResult
from dcclnet_core.training.state import TrainingState


class UsageTracker(Callback):
    """Records the step at which each scan first enters a batch.

    Args:
        cases: The dataset case of each cached case.
        listed_unlabeled_count: The number of unlabeled scans in the dataset, whether or not training reads them.
        plan: Gives the semi-supervised components that are enabled.
    """

    def __init__(self, cases: Mapping[CachedCase, Case], listed_unlabeled_count: int, plan: Plan) -> None:
        self._cases = cases
        self._listed_unlabeled_count = listed_unlabeled_count
        self._plan = plan
        # The first step by case name: with a label or pseudo-label, and without either.
        # It is None after resuming from a checkpoint that predates this record.
        self._first_steps: tuple[dict[str, int], dict[str, int]] | None = {}, {}

    def after_step(self, state: TrainingState, inferer: Inferer, result: StepResult) -> None:
        """Record the scans of the step's batch."""
        if self._first_steps is None:
            return
        labeled_steps, unlabeled_steps = self._first_steps
        for index, case in enumerate(result.batch.cases):
            first_steps = labeled_steps if index < len(result.batch.labels) else unlabeled_steps
            first_steps.setdefault(self._cases[case].name, result.step)

    def state_dict(self) -> dict[str, Any]:
        """Return the first steps as a checkpoint entry."""
        return {"first_steps": self._first_steps}

    def load_state_dict(self, checkpoint: dict[str, Any]) -> None:
        """Restore the first steps from `checkpoint`."""
        self._first_steps = checkpoint["first_steps"]

    def summarize_usage(self, selected_step: int, validation_cases: Sequence[CachedCase]) -> ScanUsage | None:
        """Count the scans and patients that contributed to the exported weights.

        Args:
            selected_step: The number of steps that those weights were trained for.
            validation_cases: The cases on which they were selected.

        Returns:
            The counts, or None if the run was resumed from a checkpoint without this record.
        """
        if self._first_steps is None:
            return None
        cases_with_labels, cases_without_labels = (
            {case for case in self._cases.values() if first_steps.get(case.name, selected_step) < selected_step}
            for first_steps in self._first_steps
        )
        pseudo_labeled_cases = {case for case in cases_with_labels if case.role is Role.UNLABELED}
        components = _list_consistency_components(self._plan) if cases_without_labels else []
        unlabeled_cases = set(pseudo_labeled_cases)
        if components:
            unlabeled_cases |= cases_without_labels
        if pseudo_labeled_cases:
            components.append("pseudo-labels from a mean teacher")
        return ScanUsage(
            *_count_scans_and_patients(cases_with_labels - pseudo_labeled_cases),
            *_count_scans_and_patients(unlabeled_cases),
            *_count_scans_and_patients([self._cases[case] for case in validation_cases]),
            self._listed_unlabeled_count,
            tuple(components),
        )


def _count_scans_and_patients(cases: Collection[Case]) -> tuple[int, int]:
    return len(cases), len({normalize_name(case.patient) for case in cases})


def _list_consistency_components(plan: Plan) -> list[str]:
    """List the enabled components whose loss weight is not zero."""
    recipe = plan.recipe
    if not recipe.consistency_weight:
        return []
    is_enabled = {
        "perturbed auxiliary decoders": recipe.aux_decoders,
        "consistency with a mean teacher": plan.setup.teacher_kind is TeacherKind.CONSISTENCY,
        "cross teaching with a Swin-UNet": recipe.vit and recipe.cross_factor > 0,
    }
    return [component for component, enabled in is_enabled.items() if enabled]
