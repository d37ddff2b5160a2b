"""The DCCLNet module for 3D Slicer: its metadata, scripting interface, widget and self-test.

Slicer executes this file at every startup, so `DCCLNetSlicerLib` is imported only when the module is used. Keep the
file ASCII: installation by drag and drop reads it in the system's encoding.
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import qt
import slicer
from slicer.ScriptedLoadableModule import (
    ScriptedLoadableModule,
    ScriptedLoadableModuleLogic,
    ScriptedLoadableModuleTest,
    ScriptedLoadableModuleWidget,
)

if TYPE_CHECKING:
    from DCCLNetSlicerLib.logic.dataset.dataset_checker import TableCheckResult
    from DCCLNetSlicerLib.logic.run_store import TrainingRun
    from DCCLNetSlicerLib.logic.scripting import CaseInfo
    from DCCLNetSlicerLib.logic.session import ModuleSession
    from DCCLNetSlicerLib.scene.nodes import Node

_TICK_INTERVAL_MILLISECONDS = 100
_HELP_TEXT = """
<p>Train a segmentation model from a few outlined scans and many more without outlines.</p>
<ol>
<li>Load your scans, outline a few in Segment Editor, and press <b>Add from scene</b>.
Give a structure the same segment name in every scan. You may skip slices at even steps.</li>
<li>Choose the minutes and press <b>Train</b>. Training goes on if you close Slicer.</li>
<li>Press <b>Segment</b>, and check the result.</li>
<li>To improve the model, press <b>Next</b>, correct and accept a few drafts, and press <b>Retrain</b>.</li>
</ol>
<p><b>For research use only.</b> This is not a medical device, and its results must not guide the care of a patient.
Your scans never leave this computer.</p>
"""
_ACKNOWLEDGEMENT_TEXT = """
<p>The method is DCCLNet: <i>Semi-Supervised Medical Image Segmentation Based on Deep Consistent Collaborative
Learning</i>, Journal of Imaging 2024, 10(5), 118,
<a href="https://doi.org/10.3390/jimaging10050118">doi:10.3390/jimaging10050118</a>.
This is an independent implementation.</p>
"""


class DCCLNetSlicer(ScriptedLoadableModule):
    """Registers the module's title, category and help text with Slicer."""

    def __init__(self, parent: Any) -> None:
        super().__init__(parent)
        parent.title = "DCCLNet"
        parent.categories = ["Segmentation"]
        parent.contributors = ["The DCCLNetSlicer contributors"]
        parent.helpText = _HELP_TEXT
        parent.acknowledgementText = _ACKNOWLEDGEMENT_TEXT


class DCCLNetSlicerLogic(ScriptedLoadableModuleLogic):
    """The scripting interface: add cases, check them, train and segment, with or without the widget.

    Methods block while processing Qt events, and never open a dialog. They raise `EngineError` or its subclass
    `InputError`, from `dcclnet_core.errors`. The cases are stored in the scene, and the runs in the workspace, so a
    script's cases and runs also appear in the panels.

    Args:
        workspace_directory: The directory for runs, models and pretrained weights. None selects the one that the
            Set-up panel shows.
    """

    def __init__(self, workspace_directory: Path | str | None = None) -> None:
        from DCCLNetSlicerLib.logic import scripting

        super().__init__()
        self._scripting = scripting
        self._workspace_directory = None
        if workspace_directory:
            self._workspace_directory = scripting.to_absolute_path("workspace_directory", workspace_directory)
        self._session: ModuleSession | None = None

    @property
    def session(self) -> ModuleSession:
        """The state that is shared with the panels. It is acquired on first use, and again after `close`."""
        from DCCLNetSlicerLib.logic.session import ModuleSession

        if self._session is None:
            self._session = ModuleSession.acquire(self._workspace_directory, self.getParameterNode)
        return self._session

    def list_missing_packages(self) -> list[str]:
        """Inspect the engine's Python environment.

        Returns:
            The names of the required packages that it lacks. The Set-up panel installs them.

        Raises:
            EngineError: The interpreter could not be run.
        """
        return self._scripting.list_missing_packages(self.session)

    def add_case(
        self,
        volume_node: Node,
        segmentation_node: Node | None = None,
        *,
        role: str | None = None,
        patient: str | None = None,
    ) -> CaseInfo:
        """Add one volume to the case table or, if it is already listed, update its case.

        Args:
            volume_node: A scalar volume in the scene that is not the proxy of a sequence.
            segmentation_node: Its segmentation or label map. None keeps a listed case's label.
            role: `labelled`, `unlabelled`, `validation`, `test` or `ignored`. With None, a new or unlabeled case
                becomes labeled if `segmentation_node` is given, and any other case keeps its role.
            patient: The patient's identifier. With None, a new case's is inferred from the subject hierarchy or from
                the volume's name.

        Returns:
            The case.

        Raises:
            InputError: A node has the wrong type or is not in the scene, or `role` is invalid.
        """
        return self._scripting.add_case(self.session, volume_node, segmentation_node, role, patient)

    def add_cases_from_scene(self) -> list[CaseInfo]:
        """Add every volume in the scene, each paired with its segmentation. Unpaired nodes are logged as a warning.

        Returns:
            All cases in the table.

        Raises:
            InputError: The scene contains no volume.
        """
        return self._scripting.add_cases_from_scene(self.session)

    def add_cases_from_directory(
        self, directory: Path | str, *, labels_directory: Path | str | None = None, fourth_axis: str | None = None
    ) -> list[CaseInfo]:
        """Add the scans and saved scenes in a directory without loading them. Skipped files are logged as warnings.

        Args:
            directory: The directory to search.
            labels_directory: The directory of the labels, if they are not in `directory`.
            fourth_axis: Whether 4D files contain `frames` or MR `sequences`. None uses the engine's default.

        Returns:
            All cases in the table.

        Raises:
            InputError: The directory contains no scan, or its class names conflict with the table's.
            EngineError: The engine is not set up, or could not list the directory.
        """
        return self._scripting.add_cases_from_directory(self.session, directory, labels_directory, fourth_axis)

    def load_sample_cases(self) -> list[CaseInfo]:
        """Load twelve synthetic cases into the scene, replacing the table's cases.

        Returns:
            The synthetic cases.

        Raises:
            EngineError: The engine is not set up.
        """
        return self._scripting.load_sample_cases(self.session)

    def list_cases(self) -> list[CaseInfo]:
        """Return the cases in the table, each with its name, patient, role and nodes."""
        return self._scripting.list_cases(self.session)

    def check_cases(self) -> TableCheckResult:
        """Check the cases for problems that affect training.

        Returns:
            The result, with `findings` (most severe first), `can_train` and `classes`.

        Raises:
            InputError: The table has no case.
            EngineError: The engine is not set up, or the check could not be completed.
        """
        return self._scripting.check_cases(self.session)

    def resolve_finding(self, choice: str) -> TableCheckResult:
        """Resolve an ambiguous finding for all cases that have it, and check the cases again.

        Args:
            choice: One of the `choices` of a finding from the last check, such as `missing_structures=absent`.

        Returns:
            The new check's result.

        Raises:
            InputError: No finding offers `choice`.
            EngineError: The check could not be completed.
        """
        return self._scripting.resolve_finding(self.session, choice)

    def train(
        self,
        *,
        minutes: float | None = None,
        steps: int | None = None,
        recipe: Path | str = "auto",
        settings: dict[str, Any] | None = None,
        seed: int | None = None,
        device: str = "auto",
        start_from: TrainingRun | Path | str | None = None,
        wait: bool = True,
    ) -> TrainingRun:
        """Train a model on the cases in the table, in a separate process that continues if Slicer exits.

        Args:
            minutes: The time budget. If both this and `steps` are None, the recipe's default budget applies.
            steps: The budget in optimization steps, as an alternative to `minutes`.
            recipe: `auto`, `paper`, or the path of a recipe file.
            settings: Overrides of the recipe's settings, by name.
            seed: The random seed, or None for the default seed.
            device: `auto`, or a torch device name such as `cpu` or `cuda:1`.
            start_from: A run, run directory or model file that provides the initial weights.
            wait: If false, return as soon as the process has started. `wait_for_training` then raises its errors.

        Returns:
            The run. If `wait` is true, it has finished or was stopped, and has a model.

        Raises:
            InputError: An argument is invalid, there is no case, another run is active, or the check found an error.
            EngineError: The engine is not set up, or training failed or was canceled.
        """
        options = self._scripting.create_training_options(minutes, steps, recipe, settings, seed)
        run = self._scripting.start_training(self.session, options, device, start_from)
        return self.wait_for_training(run) if wait else run

    def wait_for_training(self, run: TrainingRun) -> TrainingRun:
        """Wait until a run has ended, and log its warnings.

        Args:
            run: A run from `train`, `resume_training` or `list_runs`.

        Returns:
            `run`, which has finished or was stopped, and has a model.

        Raises:
            InputError: The check reported an error, so training did not start. The run is deleted.
            EngineError: Training failed, was interrupted or was canceled.
        """
        return self._scripting.wait_for_training(self.session, run)

    def stop_training(self, run: TrainingRun) -> TrainingRun:
        """End a run early, but not before its first step, and wait until it has saved its model.

        Args:
            run: The run to stop.

        Returns:
            `run`, which can be resumed unless it finished first.

        Raises:
            EngineError: As for `wait_for_training`.
        """
        return self._scripting.wait_for_training(self.session, run, should_stop=True)

    def cancel_training(self) -> None:
        """Kill the active run, if there is one. Its progress since the last checkpoint is lost."""
        training = self.session.training
        training.run_store.refresh()
        if run := training.run_store.active_run:
            training.cancel_run(run)

    def resume_training(self, run: TrainingRun, *, device: str = "auto", wait: bool = True) -> TrainingRun:
        """Continue a run for the rest of its budget, on the cases that it began with.

        Args:
            run: A run that ended early.
            device: `auto`, or a torch device name.
            wait: If false, return as soon as the process has started.

        Returns:
            `run`.

        Raises:
            InputError: Another run is active, or `run` cannot be resumed.
            EngineError: The engine is not set up, or training failed or was canceled.
        """
        self._scripting.resume_training(self.session, run, device)
        return self.wait_for_training(run) if wait else run

    def list_runs(self) -> list[TrainingRun]:
        """Return the workspace's runs with their current `state`, newest first."""
        run_store = self.session.training.run_store
        run_store.refresh()
        return run_store.entries

    def delete_run(self, run: TrainingRun) -> None:
        """Delete a run with its model, drafts and copies of scans. Its copies of segmentations are kept.

        Args:
            run: A run that has ended.

        Raises:
            InputError: The run is active, or a job is using it.
        """
        self._scripting.delete_run(self.session, run)

    def segment(
        self,
        volume_node: Node,
        *,
        model: TrainingRun | Path | str | None = None,
        device: str = "auto",
        scan_header: str | None = None,
    ) -> Node:
        """Segment a volume into a new node. Warnings about the result are logged, and stored with the node.

        Args:
            volume_node: A scalar volume in the scene. For the proxy of a sequence, every frame is segmented. If the
                table lists the volume with further MR sequences, those are used too.
            model: A run or a model file. None selects the workspace's newest model.
            device: `auto`, or a torch device name.
            scan_header: For a volume whose geometry may be missing: `stated` to use its header, or `labelled` to
                use the geometry of the model's labeled scans. None uses the option of the volume's case, if any.

        Returns:
            The new `vtkMRMLSegmentationNode`. For a sequence, it is the proxy of a new segmentation sequence.

        Raises:
            InputError: There is no model, an argument is invalid, the model cannot process the volume, or
                `scan_header` is required.
            EngineError: The engine is not set up, the job failed, or the volume changed in the meantime.
        """
        return self._scripting.segment(self.session, volume_node, model, device, scan_header)

    def close(self) -> None:
        """End idle engine processes and delete temporary files, unless the panels or another instance use them.

        This also happens when Python exits. The instance remains usable.
        """
        if self._session is not None:
            self._session.release()
            self._session = None


class DCCLNetSlicerWidget(ScriptedLoadableModuleWidget):
    """The module's panels, and the timers that advance their tasks and refresh them."""

    def setup(self) -> None:
        """Create the logic, the presenters and the views."""
        from DCCLNetSlicerLib.controller import ModuleController
        from DCCLNetSlicerLib.views.data import DataView
        from DCCLNetSlicerLib.views.review import ReviewView
        from DCCLNetSlicerLib.views.scores import ScoresView
        from DCCLNetSlicerLib.views.segment import SegmentView
        from DCCLNetSlicerLib.views.setup import SetupView
        from DCCLNetSlicerLib.views.train import TrainView

        super().setup()
        self.logic = DCCLNetSlicerLogic()
        self.controller = ModuleController(self.logic.session)
        self.setup_view = SetupView(self.controller.setup_presenter)
        self.data_view = DataView(self.controller.data_presenter)
        self.train_view = TrainView(self.controller.train_presenter, self.controller.setup_presenter)
        self.segment_view = SegmentView(self.controller.segment_presenter)
        self.review_view = ReviewView(self.controller.review_presenter)
        self.scores_view = ScoresView(self.controller.scores_presenter)
        self._views = (
            self.setup_view,
            self.data_view,
            self.train_view,
            self.segment_view,
            self.review_view,
            self.scores_view,
        )
        for view in self._views:
            self.layout.addWidget(view.group_box)
        self.layout.addStretch(1)
        self._is_entered = False
        # The views have a separate timer: Qt does not re-enter a timer, and installing PyTorch blocks the task timer.
        self._task_timer = qt.QTimer()
        self._task_timer.timeout.connect(self._advance_tasks)
        self._refresh_timer = qt.QTimer()
        self._refresh_timer.timeout.connect(self._refresh_views)
        if self.parent.property("isEntered"):  # after Reload, Slicer does not call enter()
            self.enter()

    def enter(self) -> None:
        """Start the timers. Slicer calls this when the module is selected."""
        self._is_entered = True
        self._task_timer.start(_TICK_INTERVAL_MILLISECONDS)
        self._refresh_timer.start(_TICK_INTERVAL_MILLISECONDS)
        self._advance_tasks()
        self._refresh_views()

    def exit(self) -> None:
        """Stop refreshing the panels. The timers keep running, for the review toolbar and for unfinished tasks."""
        self._is_entered = False

    def cleanup(self) -> None:
        """Stop the timers, cancel the panels' tasks and close the logic. A training run continues."""
        self._task_timer.stop()
        self._refresh_timer.stop()
        self.controller.close()
        self.logic.close()
        self.review_view.toolbar.close()

    def _advance_tasks(self) -> None:
        if not slicer.mrmlScene.IsBatchProcessing():  # the scene is incomplete while it is being loaded or closed
            self.controller.process_tick(is_module_active=self._is_entered)

    def _refresh_views(self) -> None:
        if slicer.mrmlScene.IsBatchProcessing():
            return
        if self._is_entered:
            for view in self._views:
                view.refresh()
        else:
            self.review_view.toolbar.refresh()


class DCCLNetSlicerTest(ScriptedLoadableModuleTest):
    """The self-test that Slicer runs for Reload and Test."""

    def setUp(self) -> None:
        """Clear the scene."""
        slicer.mrmlScene.Clear()

    def test_end_to_end(self) -> None:
        """Train and segment in a temporary workspace."""
        from DCCLNetSlicerLib.self_test import run_end_to_end_test

        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as workspace_directory:
            logic = DCCLNetSlicerLogic(workspace_directory)
            try:
                run_end_to_end_test(self, logic, self.delayDisplay)
            finally:
                logic.cancel_training()
                logic.close()
