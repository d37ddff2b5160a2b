"""The controls that merge one class into another, or ignore it, for training."""

from dcclnet_core.schemas.dataset_options import IGNORED_SEGMENT
from DCCLNetSlicerLib.presenters.data import DataPresenter
from DCCLNetSlicerLib.views.widgets import CollapsibleSection, ComboBox, Panel, create_hbox, create_vbox


class SegmentMergeView:
    """Lets the user map a source segment to a target segment. It is hidden unless there are at least two classes.

    Args:
        panel: The panel that contains this view and reports the errors of its actions.
        presenter: The source of the classes.
    """

    def __init__(self, panel: Panel, presenter: DataPresenter) -> None:
        self._presenter = presenter
        self._source_name: str | None = None
        self._target_name: str | None = None
        self.source_combo_box = ComboBox(panel.create_slot(self._select_source))
        self.target_combo_box = ComboBox(panel.create_slot(self._select_target))
        self.apply_button = panel.create_button(
            "Apply", self._merge_segments, "For training only. Your segmentations are not changed."
        )
        self.collapsible_section = CollapsibleSection(
            create_hbox(self.source_combo_box.widget, self.target_combo_box.widget, self.apply_button),
            title="Merge or ignore a segment",
        )
        self.widget = create_vbox(self.collapsible_section.toggle_button, self.collapsible_section.content_widget)

    def render(self) -> None:
        """Update the widgets from the classes of the latest dataset check."""
        checker = self._presenter.checker
        class_names = [label_class.display_name for label_class in checker.check_result.classes]
        self.widget.setVisible(len(class_names) > 1)
        if self._source_name not in class_names:
            self._source_name = class_names[0] if class_names else None
            self._target_name = None
        title_by_target = {name: f"counts as {name}" for name in class_names if name != self._source_name}
        title_by_target[IGNORED_SEGMENT] = "is ignored"
        self.source_combo_box.set_options([(name, name) for name in class_names], self._source_name)
        self.target_combo_box.set_options(list(title_by_target.items()), self._target_name)
        self.apply_button.setEnabled(self._target_name in title_by_target and checker.is_current)

    def _select_source(self) -> None:
        self._source_name = self.source_combo_box.value

    def _select_target(self) -> None:
        self._target_name = self.target_combo_box.value

    def _merge_segments(self) -> None:
        if self._source_name and self._target_name:
            self._presenter.merge_segments(self._source_name, self._target_name)
