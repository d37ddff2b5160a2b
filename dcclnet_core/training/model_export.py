"""Export of the selected weights as a model file, during training and at its end."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dcclnet_core import __version__
from dcclnet_core.data.cache import CachedCase
from dcclnet_core.inference.model_file import Model, save_model
from dcclnet_core.planning.plan import Plan
from dcclnet_core.schemas.scan_usage import ScanUsage
from dcclnet_core.storage.training_result import TrainingResult
from dcclnet_core.training.callbacks.usage_tracker import UsageTracker
from dcclnet_core.training.state import TrainingState
from dcclnet_core.training.validator import SliceSelection, Validator, is_undertrained
from dcclnet_core.utils.codec import encode


class ModelExporter:
    """Writes the model file of a run.

    Args:
        model_path: The file to write.
        plan: Gives the settings that inference needs.
        usage_tracker: Reports which scans contributed to the exported weights.
        validation_cases: The cases on which the weights are selected.
    """

    def __init__(
        self, model_path: Path, plan: Plan, usage_tracker: UsageTracker, validation_cases: Sequence[CachedCase]
    ) -> None:
        self._model_path = model_path
        self._plan = plan
        self._usage_tracker = usage_tracker
        self._validation_cases = validation_cases

    def save_interim_model(self, state: TrainingState) -> None:
        """Write the weights that `state` has selected so far, marked as unfinished."""
        save_model(self._model_path, self._create_model(state, is_finished=False))

    def save_final_model(
        self, state: TrainingState, validator: Validator, training_slices: SliceSelection, *, is_finished: bool
    ) -> TrainingResult:
        """Check the selected weights for undertraining, and write them.

        Args:
            state: The state after the last step and the last validation.
            validator: Computes the training Dice.
            training_slices: The labeled slices on which the training Dice is computed.
            is_finished: False if the run was stopped before its budget was exhausted.

        Returns:
            The summary of the run.
        """
        model = self._create_model(state, is_finished=is_finished)
        class_dice = validator.compute_class_dice(model.network, training_slices)
        undertrained = is_undertrained(class_dice)
        metadata = model.training_metadata | {"undertrained": undertrained}
        save_model(self._model_path, replace(model, training_metadata=metadata))
        class_names = [label_class.display_name for label_class in self._plan.classes]
        return TrainingResult(
            model=self._model_path,
            finished=is_finished,
            steps=state.budget.step,
            elapsed_seconds=round(state.timer.get_elapsed_seconds(), 1),
            selected_step=state.selected_step,
            validation_dice=state.validation.best_dice,
            training_dice=dict(zip(class_names, class_dice, strict=True)),
            undertrained=undertrained,
            usage=ScanUsage.from_json(model.training_metadata["usage"]),
        )

    def _create_model(self, state: TrainingState, *, is_finished: bool) -> Model:
        plan = self._plan
        usage = self._usage_tracker.summarize_usage(state.selected_step, self._validation_cases)
        metadata = {
            "engine_version": __version__,
            "recipe": plan.recipe.to_json_without_paths(),
            "seed": plan.seed,
            "scans": plan.scan_counts,
            "warm_start": plan.is_warm_start,
            "steps": state.budget.step,
            "kept_step": state.selected_step,
            "usage": encode(usage) if usage else None,
            "validation_dice": state.validation.best_dice,
            "finished": is_finished,
        }
        return Model(
            state.copy_selected_network(),
            plan.architecture,
            plan.preprocessing,
            plan.classes,
            metadata,
            plan.inference_config,
            plan.reference_statistics,
        )
