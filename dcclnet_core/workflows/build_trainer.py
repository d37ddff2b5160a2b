"""Construct the trainer and all of its components for a new or resumed run, and run it."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from dcclnet_core.config.pretrained import MOBILENET_WEIGHTS
from dcclnet_core.data.cache import CachedCase, SliceCache
from dcclnet_core.data.checks.report import DatasetReport
from dcclnet_core.evaluation.held_out import select_held_out_cases
from dcclnet_core.geometry.orientation import Orientation
from dcclnet_core.inference.base import Inferer
from dcclnet_core.inference.factory import create_inferer
from dcclnet_core.inference.model_file import Model, load_model
from dcclnet_core.networks.dcclnet import DCCLNet
from dcclnet_core.planning.batch_size import resolve_budget
from dcclnet_core.planning.plan import Plan
from dcclnet_core.planning.training_setup import SamplerKind, TeacherKind
from dcclnet_core.planning.warm_start import get_warm_start_weights, require_compatible_model
from dcclnet_core.runtime.device import Runtime, select_runtime
from dcclnet_core.runtime.process_settings import enable_determinism, enable_memory_reuse
from dcclnet_core.runtime.stop_signal import monitor_stop_requests
from dcclnet_core.runtime.timer import PausableTimer
from dcclnet_core.schemas.cases import Case, Role
from dcclnet_core.schemas.events import Event, EventCallback
from dcclnet_core.storage.run_config import RunConfig
from dcclnet_core.storage.run_directory import RunDirectory
from dcclnet_core.storage.training_result import TrainingResult
from dcclnet_core.training.batch_size_finder import reduce_batch_size_to_fit
from dcclnet_core.training.callbacks.budget import Budget, estimate_durations, measure_inference_speed
from dcclnet_core.training.callbacks.checkpoint import Checkpointer, load_checkpoint
from dcclnet_core.training.callbacks.hard_negative_mining import HardNegativeMiner
from dcclnet_core.training.callbacks.preview import PreviewWriter
from dcclnet_core.training.callbacks.progress import ProgressReporter
from dcclnet_core.training.callbacks.usage_tracker import UsageTracker
from dcclnet_core.training.callbacks.validation import ValidationCallback
from dcclnet_core.training.initial_weights import initialize_networks, resolve_pretrained_paths
from dcclnet_core.training.model_export import ModelExporter
from dcclnet_core.training.sampling.base import Sampler
from dcclnet_core.training.sampling.device_cache import DeviceCache
from dcclnet_core.training.sampling.patch_sampler import PatchSampler
from dcclnet_core.training.sampling.slice_sampler import SliceSampler
from dcclnet_core.training.state import TrainingState
from dcclnet_core.training.teacher.base import NullTeacher, Teacher
from dcclnet_core.training.teacher.ema_teacher import ConsistencyTeacher
from dcclnet_core.training.teacher.pseudo_labeler import PseudoLabeler
from dcclnet_core.training.train_step import TrainStep
from dcclnet_core.training.trainer import Trainer
from dcclnet_core.training.validation_state import ValidationState, compute_validation_case_count
from dcclnet_core.training.validator import SliceSelection, Validator, sample_slices
from dcclnet_core.transforms.spatial import AugmentationConfig
from dcclnet_core.utils.codec import decode
from dcclnet_core.utils.parallel import map_in_parallel


@dataclass(frozen=True)
class _TrainingData:
    cache: SliceCache
    report: DatasetReport
    dataset_cases: Mapping[CachedCase, Case]
    cases_by_role: Mapping[Role, Sequence[CachedCase]]
    training_slices: SliceSelection
    """The labeled slices on which the final model is checked for undertraining."""


def build_and_run_trainer(
    run: RunDirectory,
    run_config: RunConfig,
    report: DatasetReport,
    timer: PausableTimer,
    on_event: EventCallback,
    raise_if_cancelled: Callable[[], None],
) -> TrainingResult:
    """Plan a run or load its plan, train from the latest checkpoint if there is one, and export the model.

    Args:
        run: The run directory, whose lock the caller holds.
        run_config: The user's settings, with paths at their current locations.
        report: The checked dataset.
        timer: The run's timer. The time of earlier starts is added to it.
        on_event: Receives all events.
        raise_if_cancelled: Called after each case is read. It raises to abort the run before training begins.

    Returns:
        The summary of the finished or stopped run.

    Raises:
        InputError: The data has changed, or a checkpoint, a weights file or the parent model is unusable.
        EngineError: Training diverged.
    """
    runtime = select_runtime(run_config.device, run_config.recipe.precision)
    checkpoint = load_checkpoint(run, on_event)
    parent_path = None if checkpoint else run_config.parent_model_path
    parent_model = load_model(parent_path) if parent_path else None
    is_planned = run.plan_path.exists()
    plan = Plan.load(run) if is_planned else _create_plan(run_config, report, runtime, parent_model, raise_if_cancelled)
    plan.require_same_data(report)

    pretrained_paths = {}
    if not checkpoint:
        plan = reduce_batch_size_to_fit(plan, runtime, on_event)
        if parent_path and parent_model:
            require_compatible_model(parent_path, parent_model, plan.architecture, plan.preprocessing)
        pretrained_paths = resolve_pretrained_paths(plan, run_config.weights_paths, timer, on_event)
        if plan.uses_pretrained_encoder and MOBILENET_WEIGHTS not in pretrained_paths:
            plan = replace(plan, recipe=replace(plan.recipe, encoder_weights="random"))
    on_event(Event("plan", str(plan)))
    on_event(Event("device", str(runtime), {"device": str(runtime.device), "precision": str(runtime.dtype)}))
    if checkpoint:
        on_event(Event("resumed", f"Resuming from step {checkpoint['step']}.", {"step": checkpoint["step"]}))

    cache = SliceCache(run.cache_directory, plan.preprocessing, plan.classes, run_config.dataset.missing_structures)
    with closing(cache), enable_determinism(runtime.device, plan.thread_count):
        networks = initialize_networks(plan.recipe, plan.setup, plan.seed, runtime, pretrained_paths)
        data = _cache_training_data(cache, plan, report, raise_if_cancelled)
        teacher = _create_teacher(plan, networks, data)
        train_step = TrainStep(plan.recipe, networks, teacher, plan.seed, runtime)
        if parent_model:
            networks.load_initial_weights(get_warm_start_weights(parent_model, networks.unet, plan.classes))
        if not (is_planned or run_config.recipe.steps or run_config.recipe.minutes):
            plan = _extend_default_budget(plan, timer, on_event)
        if not checkpoint:
            plan.save(run)

        with monitor_stop_requests(run.stop_file_path) as is_stop_requested, enable_memory_reuse(runtime.device):
            inferer = create_inferer(plan.architecture, plan.preprocessing, plan.inference_config.tta, runtime)
            validator = Validator(cache, inferer, plan.inference_config.postprocessing)
            state = _create_state(plan, train_step, data, inferer, validator, timer, checkpoint, on_event)
            trainer, exporter = _create_trainer(run, plan, state, data, inferer, validator, checkpoint, on_event)
            del checkpoint  # it is as large as the networks
            is_finished = trainer.train(is_stop_requested)
            return exporter.save_final_model(state, validator, data.training_slices, is_finished=is_finished)


def _create_plan(
    run_config: RunConfig,
    report: DatasetReport,
    runtime: Runtime,
    parent_model: Model | None,
    raise_if_cancelled: Callable[[], None],
) -> Plan:
    recipe = resolve_budget(run_config.recipe, runtime)
    parent_preprocessing = parent_model.preprocessing if parent_model else None
    plan = Plan.from_report(recipe, run_config.seed, report, runtime, raise_if_cancelled, parent_preprocessing)
    scored_names = {case.name for case in select_held_out_cases(run_config.dataset)[1] if case.label_path}
    grids = [summary.grid for summary in report.cases if summary.grid and summary.case.name in scored_names]
    return replace(plan, evaluation_slice_count=sum(Orientation.from_grid(grid).get_shape(grid)[0] for grid in grids))


def _extend_default_budget(plan: Plan, timer: PausableTimer, on_event: EventCallback) -> Plan:
    """Add the reading time to a budget that the user did not set, so that a large dataset cannot exhaust it."""
    reading_minutes = round(timer.get_elapsed_seconds() / 60)
    if not reading_minutes:
        return plan
    minutes = reading_minutes + (plan.recipe.minutes or 0)
    on_event(Event("plan", f"Reading the scans took {reading_minutes} min, so the run takes {minutes:g} min in all."))
    return replace(plan, recipe=replace(plan.recipe, minutes=minutes))


def _cache_training_data(
    cache: SliceCache, plan: Plan, report: DatasetReport, raise_if_cancelled: Callable[[], None]
) -> _TrainingData:
    cases = [summary.case for summary in report.cases if summary.case.name in plan.case_hashes]
    dataset_cases = {}
    # Closing joins the threads, so that none is still writing when an aborted run's directory is deleted.
    with closing(map_in_parallel(lambda case: cache.add_case(case, plan.case_hashes[case.name]), cases)) as results:
        for case, cached_case in zip(cases, results, strict=True):
            dataset_cases[cached_case] = case
            raise_if_cancelled()
    cases_by_role = {
        role: [cached_case for cached_case, case in dataset_cases.items() if case.role is role] for role in Role
    }
    return _TrainingData(cache, report, dataset_cases, cases_by_role, sample_slices(cases_by_role[Role.LABELED]))


def _create_teacher(plan: Plan, networks: DCCLNet, data: _TrainingData) -> Teacher:
    match plan.setup.teacher_kind:
        case TeacherKind.NONE:
            return NullTeacher()
        case TeacherKind.CONSISTENCY:
            return ConsistencyTeacher(networks, plan.recipe.teacher_noise)
        case TeacherKind.PSEUDO_LABELS:
            assert networks.ema_network is not None
            return PseudoLabeler(plan, data.cache, data.cases_by_role[Role.UNLABELED], networks.ema_network)


def _create_sampler(
    plan: Plan, data: _TrainingData, teacher: Teacher, miner: HardNegativeMiner, runtime: Runtime
) -> Sampler:
    labeled_cases, unlabeled_cases = data.cases_by_role[Role.LABELED], data.cases_by_role[Role.UNLABELED]
    device_cache = DeviceCache(data.cache, (*labeled_cases, *unlabeled_cases), runtime)
    match plan.setup.sampler_kind:
        case SamplerKind.SLICE:
            return SliceSampler(device_cache, labeled_cases, unlabeled_cases, plan.recipe, plan.setup, plan.seed)
        case SamplerKind.PATCH:
            tta = plan.inference_config.tta  # TTA uses the symmetries that the network is trained with
            return PatchSampler(
                device_cache,
                labeled_cases,
                unlabeled_cases,
                plan,
                AugmentationConfig(180 if tta.use_rotations else plan.recipe.rotate_degrees, tta.use_flips),
                get_hard_negatives=lambda: miner.pool,
                pseudo_labeler=teacher if isinstance(teacher, PseudoLabeler) else None,
            )


def _create_state(
    plan: Plan,
    train_step: TrainStep,
    data: _TrainingData,
    inferer: Inferer,
    validator: Validator,
    timer: PausableTimer,
    checkpoint: dict[str, Any] | None,
    on_event: EventCallback,
) -> TrainingState:
    """Create the state of a new run, or restore it from `checkpoint`, with time estimates for this device."""
    timed_case = data.cases_by_role[Role.LABELED][0]
    speed = measure_inference_speed(
        lambda indices: validator.compute_class_dice(train_step.inference_network, [(timed_case, indices)]),
        timed_case,
        plan.architecture.spatial_dims,
        plan.inference_config,
        timer,
    )
    validation_cases = data.cases_by_role[Role.VALIDATION]
    if checkpoint:
        train_step.load_state_dict(checkpoint["learner"])
        train_step.teacher.load_state_dict(checkpoint.get("teaching", {}))
        timer.add_elapsed_seconds(checkpoint["seconds"])
        budget = Budget(plan.recipe, timer, checkpoint["step"], checkpoint["progress"])
        validation = decode(ValidationState, checkpoint["validations"])
    else:
        budget = Budget(plan.recipe, timer)
        remaining_seconds = budget.remaining_seconds if plan.recipe.minutes else math.inf
        case_count = compute_validation_case_count(validation_cases, speed.full_seconds, remaining_seconds, on_event)
        validation = ValidationState(case_count)
    budget.estimates = estimate_durations(
        speed,
        train_step.networks,
        budget.total_seconds,
        validation_slice_count=sum(case.slice_count for case in validation_cases[: validation.case_count]),
        training_slice_count=sum(
            min(len(slice_indices) * (1 + inferer.context_slice_count), case.slice_count)
            for case, slice_indices in data.training_slices
        ),
        evaluation_slice_count=plan.evaluation_slice_count,
    )
    return TrainingState(train_step, budget, timer, validation)


def _create_trainer(
    run: RunDirectory,
    plan: Plan,
    state: TrainingState,
    data: _TrainingData,
    inferer: Inferer,
    validator: Validator,
    checkpoint: dict[str, Any] | None,
    on_event: EventCallback,
) -> tuple[Trainer, ModelExporter]:
    runtime, teacher = state.train_step.runtime, state.train_step.teacher
    validation_cases = data.cases_by_role[Role.VALIDATION][: state.validation.case_count]
    unlabeled_count = sum(1 for summary in data.report.cases if summary.grid and summary.case.role is Role.UNLABELED)

    usage_tracker = UsageTracker(data.dataset_cases, unlabeled_count, plan)
    miner = HardNegativeMiner(plan, data.cache, data.cases_by_role[Role.LABELED])
    progress_reporter = ProgressReporter(on_event)
    exporter = ModelExporter(run.model_path, plan, usage_tracker, validation_cases)
    checkpointer = Checkpointer(run, [miner, usage_tracker], exporter, progress_reporter, on_event)
    callbacks = [
        ValidationCallback(plan, validation_cases, validator, checkpointer, progress_reporter, on_event),
        checkpointer,  # before the miner, which repeats its search of this step after a resume
        miner,
        usage_tracker,
        progress_reporter,
        PreviewWriter(run.preview_path, data.cache, data.cases_by_role, data.report, plan.classes),
    ]
    if checkpoint:
        for callback in callbacks:
            callback.load_state_dict(checkpoint)
    sampler = _create_sampler(plan, data, teacher, miner, runtime)
    return Trainer(state, sampler, teacher, inferer, callbacks), exporter
