"""The Train panel: training options, run controls, progress and training curves."""

from functools import partial
from pathlib import Path

import qt

from DCCLNetSlicerLib.logic.run_store import RunState
from DCCLNetSlicerLib.presenters.setup import SetupPresenter
from DCCLNetSlicerLib.presenters.train import TrainPresenter
from DCCLNetSlicerLib.views import dialogs
from DCCLNetSlicerLib.views.training_plot import TrainingPlot
from DCCLNetSlicerLib.views.widgets import (
    MAX_TIME_BUDGET_MINUTES,
    CollapsibleSection,
    ComboBox,
    MessageWidget,
    Panel,
    ProgressWidget,
    create_form,
    create_hbox,
    create_label,
    create_vbox,
)

_MAX_SEED = 2**31 - 1  # QSpinBox holds a signed 32-bit integer.
_TITLE_BY_RECIPE = {"auto": "Automatic", "paper": "As in the paper (needs a GPU)"}
_TITLE_BY_SETTING = {"aux_decoders": "Auxiliary decoders", "teacher": "Mean teacher", "vit": "Cross teaching"}
_BOOLEAN_SETTING_OPTIONS = [(None, "As the recipe has it"), (True, "On"), (False, "Off")]


class TrainView(Panel):
    """Shows the training options and the selected run.

    Args:
        presenter: The source of the options and the runs.
        setup_presenter: The source of the device selection.
    """

    def __init__(self, presenter: TrainPresenter, setup_presenter: SetupPresenter) -> None:
        super().__init__("2. Train", presenter)
        self._train_presenter = presenter
        self._setup_presenter = setup_presenter
        self.minutes_spin_box = qt.QSpinBox()
        self.minutes_spin_box.setRange(1, MAX_TIME_BUDGET_MINUTES)
        self._default_minutes = presenter.default_training_minutes
        self.minutes_spin_box.setValue(self._default_minutes)
        self.minutes_spin_box.setToolTip("More minutes give a better model.")
        self.seed_spin_box = qt.QSpinBox()
        self.seed_spin_box.setRange(0, _MAX_SEED)
        self.seed_spin_box.setValue(presenter.options.seed)
        self._store_spin_box_values()
        self.train_button = self.create_button(
            "Train", self._start_training, "Train a new model on the listed scans.", is_primary=True
        )
        self.recipe_combo_box = ComboBox(self.create_slot(self._select_recipe))
        self.setting_combo_boxes = {
            name: ComboBox(self.create_slot(partial(self._override_setting, name))) for name in _TITLE_BY_SETTING
        }
        self.device_combo_box = ComboBox(self.create_slot(self._select_device))
        self.advanced_section = CollapsibleSection(
            create_form(
                ("Recipe", self.recipe_combo_box.widget),
                *((_TITLE_BY_SETTING[name], combo_box.widget) for name, combo_box in self.setting_combo_boxes.items()),
                ("Seed", self.seed_spin_box),
                ("Device", self.device_combo_box.widget),
            )
        )

        self.run_combo_box = ComboBox(self.create_slot(self._select_run))
        self.stop_button = self.create_button(
            "Stop", presenter.stop_training, "Save the model as it is now. Resume continues."
        )
        self.cancel_run_button = self.create_button(
            "Cancel", presenter.cancel_training, "End at once. Work since the last save is lost."
        )
        self.resume_button = self.create_button(
            "Resume", presenter.resume_training, "Use the rest of this training's minutes."
        )
        self.log_button = self.create_button("Show log", self._show_log)
        self.delete_button = self.create_button("Delete...", self._delete_run, "Delete this training and its model.")
        self.run_progress_widget = ProgressWidget(self.stop_button, self.cancel_run_button)
        self.run_summary_widget = MessageWidget()
        self.plot = TrainingPlot()
        self._run_section = create_vbox(
            create_hbox(
                self.run_combo_box.widget,
                self.resume_button,
                self.log_button,
                self.delete_button,
                stretch_widget=self.run_combo_box.widget,
            ),
            self.run_progress_widget.widget,
            self.run_summary_widget.widget,
            self.plot.widget,
        )
        self.add_widgets(
            create_hbox(
                create_label("Minutes", word_wrap=False),
                self.minutes_spin_box,
                self.train_button,
                self.advanced_section.toggle_button,
                stretch_widget=self.train_button,
            ),
            self.advanced_section.content_widget,
            self.progress_widget.widget,
            self.message_widget.widget,
            self._run_section,
        )

    def render(self) -> None:
        """Update the widgets from the presenters' state."""
        self.train_button.setEnabled(not self._train_presenter.is_busy)
        self._synchronize_spin_boxes()
        self._render_advanced_options()
        self._render_selected_run()

    def _synchronize_spin_boxes(self) -> None:
        # The time budget follows the presenter's default unless the user has entered another value.
        default_minutes = self._train_presenter.default_training_minutes
        if default_minutes != self._default_minutes and self.minutes_spin_box.value == self._default_minutes:
            self.minutes_spin_box.setValue(default_minutes)
        self._default_minutes = default_minutes
        # Edits are stored immediately, because the Retrain button also uses these options.
        if (self.minutes_spin_box.value, self.seed_spin_box.value) != self._stored_spin_box_values:
            self._store_spin_box_values()

    def _store_spin_box_values(self) -> None:
        options = self._train_presenter.options
        options.minutes = self.minutes_spin_box.value
        options.seed = self.seed_spin_box.value
        self._stored_spin_box_values = (options.minutes, options.seed)

    def _render_advanced_options(self) -> None:
        options = self._train_presenter.options
        recipe_options: list[tuple[str | None, str]] = list(_TITLE_BY_RECIPE.items())
        if options.recipe not in _TITLE_BY_RECIPE:
            recipe_options.append((options.recipe, Path(options.recipe).name))
        recipe_options.append((None, "Choose a recipe file..."))
        self.recipe_combo_box.set_options(recipe_options, options.recipe)
        for setting_name, combo_box in self.setting_combo_boxes.items():
            combo_box.set_options(_BOOLEAN_SETTING_OPTIONS, options.settings.get(setting_name))
        device_options = [(device, device) for device in self._setup_presenter.available_devices]
        self.device_combo_box.set_options([("auto", "Automatic"), *device_options], self._setup_presenter.device)

    def _render_selected_run(self) -> None:
        presenter = self._train_presenter
        run = presenter.selected_run
        self._run_section.setVisible(run is not None)
        if run is None:
            return
        run_options = [(entry, f"{entry.display_name}, {entry.state}") for entry in presenter.run_store.entries]
        self.run_combo_box.set_options(run_options, run)
        self.run_progress_widget.set_progress(presenter.progress)
        self.stop_button.setEnabled(presenter.can_stop)
        self.resume_button.setVisible(run.can_resume)
        self.resume_button.setEnabled(not presenter.is_busy)
        self.delete_button.setVisible(run.state is not RunState.RUNNING)
        self.run_summary_widget.set_message(presenter.run_summary)
        self.plot.widget.setVisible(bool(run.history.loss_curve))
        self.plot.update_plot(run.history, run.run_directory.preview_path)

    def _start_training(self) -> None:
        for spin_box in (self.minutes_spin_box, self.seed_spin_box):
            spin_box.interpretText()
        self._store_spin_box_values()
        self._train_presenter.start_training()

    def _select_recipe(self) -> None:
        recipe = self.recipe_combo_box.value
        if not recipe:
            recipe = dialogs.select_open_path(self.group_box, "Choose a recipe", "Recipes (*.yaml *.yml)")
        if recipe:
            self._train_presenter.options.recipe = str(recipe)

    def _override_setting(self, setting_name: str) -> None:
        settings = self._train_presenter.options.settings
        settings.pop(setting_name, None)
        value = self.setting_combo_boxes[setting_name].value
        if value is not None:
            settings[setting_name] = value

    def _select_device(self) -> None:
        self._setup_presenter.device = self.device_combo_box.value

    def _select_run(self) -> None:
        self._train_presenter.selected_run = self.run_combo_box.value

    def _show_log(self) -> None:
        if run := self._train_presenter.selected_run:
            dialogs.show_log(self.group_box, run.process.job_directory.log_path)

    def _delete_run(self) -> None:
        presenter = self._train_presenter
        run = presenter.selected_run
        if run and dialogs.show_confirmation(self.group_box, presenter.delete_confirmation_text, "Delete"):
            presenter.delete_run(run)
