"""The training plan: all settings of a run, fixed at its first start and stored as `plan.json`."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch

from dcclnet_core.config.recipe import Recipe
from dcclnet_core.data.checks.report import DatasetReport
from dcclnet_core.errors import InputError
from dcclnet_core.inference.tta import InferenceConfig
from dcclnet_core.messages import Message
from dcclnet_core.networks.architecture import Architecture, ArchitectureName
from dcclnet_core.planning.planner import derive_settings
from dcclnet_core.planning.summary import format_plan_summary
from dcclnet_core.planning.training_setup import TrainingSetup, resolve_training_setup
from dcclnet_core.preprocessing.pipeline import PreprocessingConfig
from dcclnet_core.preprocessing.reference_statistics import ReferenceStatistics
from dcclnet_core.runtime.device import Runtime
from dcclnet_core.schemas.cases import Case, Role
from dcclnet_core.schemas.label_classes import LabelClass
from dcclnet_core.storage.migrations import migrate
from dcclnet_core.storage.run_directory import RunDirectory
from dcclnet_core.utils.codec import decode, encode, stored_keys, stored_options
from dcclnet_core.utils.formatting import format_truncated_list


@stored_options(required_keys=("finishing", "volumes"))
@stored_keys(
    "recipe",
    "seed",
    "classes",
    "preprocessing",
    case_hashes="fingerprints",
    scan_counts="scans",
    thread_count="threads",
    inference_config="finishing",
    volume_ranges="volumes",
    reference_statistics="familiar",
    is_warm_start="is_warm",
    evaluation_slice_count="scored_slices",
)
@dataclass(frozen=True)
class Plan:
    """Holds a run's recipe with all settings derived, and the dataset properties that training depends on."""

    recipe: Recipe
    seed: int
    classes: tuple[LabelClass, ...]
    case_hashes: dict[str, str]
    """The content hash of each case that training reads, by case name."""
    scan_counts: dict[str, int]
    """The number of those cases, by role."""
    thread_count: int
    """The number of CPU threads. A resumed run must use the same number to give the same weights."""
    preprocessing: PreprocessingConfig
    inference_config: InferenceConfig = field(default_factory=InferenceConfig)
    volume_ranges: tuple[tuple[float, float], ...] = ()
    """The minimum and maximum labeled volume per scan in mm³: of the union of all classes, then of each class."""
    reference_statistics: ReferenceStatistics = field(default_factory=ReferenceStatistics)
    is_warm_start: bool = False
    """Whether the weights are initialized from an earlier model."""
    evaluation_slice_count: int = 0
    """The number of slices in the held-out cases that are scored after training."""

    @classmethod
    def from_report(
        cls,
        recipe: Recipe,
        seed: int,
        report: DatasetReport,
        runtime: Runtime,
        raise_if_cancelled: Callable[[], None],
        parent_preprocessing: PreprocessingConfig | None = None,
    ) -> "Plan":
        """Plan a new run.

        Args:
            recipe: The user's recipe, whose unset settings are derived.
            seed: The run's seed.
            report: The checked dataset.
            runtime: The training device, which affects the batch size.
            raise_if_cancelled: Called after each labeled case is measured.
            parent_preprocessing: The preprocessing of the model to warm-start from, or None.

        Returns:
            The plan.
        """
        settings = derive_settings(recipe, report, runtime, raise_if_cancelled, parent_preprocessing)
        unused_roles = (Role.TEST,) if settings.recipe.uses_unlabeled_data else (Role.TEST, Role.UNLABELED)
        summaries = [summary for summary in report.cases if summary.grid and summary.case.role not in unused_roles]
        return cls(
            recipe=settings.recipe,
            seed=seed,
            classes=report.classes,
            case_hashes={summary.case.name: summary.case_hash for summary in summaries},
            scan_counts=dict(Counter(summary.case.role.value for summary in summaries)),
            thread_count=torch.get_num_threads(),
            preprocessing=settings.preprocessing,
            inference_config=settings.inference_config,
            volume_ranges=settings.volume_ranges,
            reference_statistics=settings.reference_statistics,
            is_warm_start=parent_preprocessing is not None,
        )

    @cached_property
    def setup(self) -> TrainingSetup:
        """The architecture, sampler, teacher and sizes that the recipe resolves to."""
        return resolve_training_setup(
            self.recipe, self.preprocessing.channel_count, len(self.classes) + 1, self.preprocessing.anisotropy
        )

    @property
    def architecture(self) -> Architecture:
        """The architecture of the exported network."""
        return self.setup.architecture

    @property
    def uses_pretrained_encoder(self) -> bool:
        """Whether the `encoder_weights` setting determines the encoder's initial weights."""
        return self.architecture.name is ArchitectureName.MOBILENET_UNET and not self.is_warm_start

    def require_same_data(self, report: DatasetReport) -> None:
        """Check that the cases in `report` have the hashes that were planned with.

        Raises:
            InputError: A scan or a label has changed.
        """
        changed_files = [
            _describe_case_files(summary.case)
            for summary in report.cases
            if self.case_hashes.get(summary.case.name, summary.case_hash) != summary.case_hash
        ]
        if changed_files:
            raise InputError(
                "training-data-changed",
                "Changed, moved or damaged since this run began: {files}. "
                "Restore the original files, or start a new run.",
                files=format_truncated_list(changed_files),
            )

    def save(self, run: RunDirectory) -> None:
        """Write the plan to `run`."""
        run.write_record(run.plan_path, encode(self))

    @classmethod
    def load(cls, run: RunDirectory) -> "Plan":
        """Read the plan of `run`, in any supported format.

        Raises:
            InputError: The file is damaged or has a newer format.
        """
        with run.open_record(run.plan_path) as content:
            return decode(cls, migrate("plan", content))

    def __str__(self) -> str:
        return format_plan_summary(self)


def _describe_case_files(case: Case) -> Message:
    if case.label_path:
        return Message("{image_path} or {label_path}", image_path=case.image_path, label_path=case.label_path)
    return Message("{image_path}", image_path=case.image_path)
