"""The review of one draft: the scan, the segmentation that the user corrects, and its checked slices."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import slicer

from dcclnet_core.errors import InputError
from dcclnet_core.schemas.label_classes import ACCEPTED_TAG, ALL_SLICES, DRAFT_TAG, LabelClass
from dcclnet_core.storage.review_queue import QueueEntry
from dcclnet_core.utils.atomic_io import write_atomically
from DCCLNetSlicerLib.app import slicer_api
from DCCLNetSlicerLib.scene import display, node_reader, node_writer, nodes, sequences
from DCCLNetSlicerLib.scene.nodes import Node
from DCCLNetSlicerLib.scene.slice_navigation import SliceNavigator

_OVERLAY_OPACITY = 0.6
_CHECKED_SLICES_ATTRIBUTE = "DCCLNet.Checked"
_PREVIEW_REFERENCE_ROLE = "SegmentationResultPreview"  # From AbstractScriptedSegmentEditorAutoCompleteEffect.py.


def find_unaccepted_draft(scan: Node, entry: QueueEntry) -> Node | None:
    """Find a draft whose review was started but not completed, possibly before the scene was saved and reloaded.

    Args:
        scan: The volume that the draft segments.
        entry: The scan's entry in the review queue.

    Returns:
        The most recently added such segmentation node, or None.
    """
    for node in reversed(nodes.find_scan_segmentations(scan)):
        if node.GetAttribute(nodes.UNDER_REVIEW_ATTRIBUTE) == entry.scan_hash:
            return node
    return None


class DraftSession:
    """Marks a segmentation node as under review, displays it and saves the user's corrections.

    Args:
        entry: The scan's entry in the review queue.
        sequence_index: The index value of the frame under review, or None if the scan is not a Slicer sequence.
        scan_node: The scan's volume node.
        segmentation_node: The draft.
        uncertainty_path: The file of the uncertainty map, or None if there is none.
        checked_slice_indices: The slices that the user has verified, or None to keep those stored in the node.
    """

    def __init__(
        self,
        entry: QueueEntry,
        sequence_index: str | None,
        scan_node: Node,
        segmentation_node: Node,
        uncertainty_path: Path | None,
        checked_slice_indices: Iterable[int] | None,
    ) -> None:
        self.entry = entry
        self.scan_node = scan_node
        self.segmentation_node = segmentation_node
        self.uncertainty_path = uncertainty_path
        self._sequence_index = sequence_index
        self._navigator = SliceNavigator(scan_node, entry.index_to_lps)
        self._overlay_node: Node | None = None
        segmentation_node.SetAttribute(nodes.UNDER_REVIEW_ATTRIBUTE, entry.scan_hash)
        if checked_slice_indices is None:
            checked_slice_indices = self.checked_slice_indices
        self._set_checked_slices(checked_slice_indices)

    @property
    def exists(self) -> bool:
        """Whether both the scan and the draft are still in the scene."""
        return nodes.is_in_scene(self.scan_node) and nodes.is_in_scene(self.segmentation_node)

    @property
    def checked_slice_indices(self) -> tuple[int, ...]:
        """The engine's indices of the slices that the user has verified, in ascending order."""
        attribute = self.segmentation_node.GetAttribute(_CHECKED_SLICES_ATTRIBUTE) or ""
        return tuple(int(index) for index in attribute.split())

    @property
    def is_empty(self) -> bool:
        """Whether the draft has no foreground voxel."""
        segments = nodes.list_segments(self.segmentation_node)
        layers = [segment.GetRepresentation(nodes.BINARY_LABELMAP) for segment in segments]
        return not any(
            layer and layer.GetNumberOfPoints() and layer.GetPointData().GetScalars().GetRange()[1] for layer in layers
        )

    @property
    def displayed_slice_index(self) -> int | None:
        """The index of the slice in the red view, or None if that view shows none of the scan's slices."""
        index = self._navigator.get_displayed_slice_index()
        return index if index is not None and 0 <= index < self.entry.slice_count else None

    @property
    def classes(self) -> list[LabelClass]:
        """The name, color and terminology of each segment. Every label value is 0."""
        return [
            LabelClass(0, segment.GetName(), segment.GetColor(), segment.GetTerminology())
            for segment in nodes.list_segments(self.segmentation_node)
        ]

    def require_displayed(self) -> None:
        """Verify that a decision would apply to the scan and draft that the user sees and edits.

        Raises:
            InputError: The scan's geometry has changed, another scan, frame or segmentation is displayed, or a
                Segment Editor preview is pending.
        """
        if not self._navigator.matches_scan_geometry(self.entry.slice_count):
            raise InputError(
                "scan-geometry-changed",
                "{name} has been moved since it was queued. Press Done, and choose your outline in its row.",
                name=self.entry.name,
            )
        editor_node = slicer.mrmlScene.GetSingletonNode("SegmentEditor", "vtkMRMLSegmentEditorNode")
        is_frame_displayed = (
            self._sequence_index is None or sequences.get_displayed_frame_index(self.scan_node) == self._sequence_index
        )
        is_draft_selected = not editor_node or editor_node.GetSegmentationNode() is self.segmentation_node
        if not (
            display.get_displayed_volume() is self.scan_node
            and is_frame_displayed
            and is_draft_selected
            and self.segmentation_node.GetDisplayVisibility()
        ):
            raise InputError(
                "draft-not-displayed",
                "The scan under review is not in view with its draft. Press Show to return to it.",
            )
        if editor_node and editor_node.GetNodeReference(_PREVIEW_REFERENCE_ROLE):
            raise InputError("editor-preview-pending", "Segment Editor shows a preview. Apply or cancel it first.")

    def show_in_editor(self) -> None:
        """Open the draft in Segment Editor, with the slice views centered on the entry's focus voxel."""
        if self._sequence_index is not None:
            sequences.show_frame(self.scan_node, self._sequence_index)
        display.show_case(self.scan_node, self.segmentation_node)
        slicer_api.open_in_segment_editor(self.segmentation_node, self.scan_node)
        self._navigator.jump_to_voxel(self.entry.focus_voxel_index)

    def set_uncertainty_visible(self, is_visible: bool) -> None:
        """Overlay the uncertainty map, if its file exists, when `is_visible` is true; otherwise remove the overlay."""
        if self._overlay_node and not is_visible:
            node_reader.remove_node(self._overlay_node)
            self._overlay_node = None
        elif is_visible and self.uncertainty_path and self.uncertainty_path.exists():
            if not self._overlay_node:
                self._overlay_node = node_reader.load_uncertainty_overlay(self.uncertainty_path, self.scan_node)
            slicer.util.setSliceViewerLayers(foreground=self._overlay_node, foregroundOpacity=_OVERLAY_OPACITY)

    def toggle_slice_checked(self) -> None:
        """Check or uncheck the slice in the red view.

        Raises:
            InputError: The red view shows none of the scan's slices.
        """
        slice_index = self.displayed_slice_index
        if slice_index is None:
            raise InputError(
                "slice-not-displayed",
                "The red view does not show one of this scan's slices. Scroll it back, or press Show.",
            )
        self._set_checked_slices(set(self.checked_slice_indices) ^ {slice_index})

    def save(self, accepted_path: Path, edited_path: Path) -> None:
        """Write the corrected draft to two files, each atomically.

        Args:
            accepted_path: Receives the segments tagged as accepted. If any slices are checked, the rest are erased.
            edited_path: Receives the complete segmentation, with its tags unchanged.

        Raises:
            EngineError: The segmentation cannot be converted or written.
        """
        with write_atomically(accepted_path) as temporary_path:
            node_writer.write_label(
                self.segmentation_node, self.scan_node, temporary_path, is_pinned=True, before_write=self._mark_accepted
            )
        with write_atomically(edited_path) as temporary_path:
            node_writer.write_label(self.segmentation_node, self.scan_node, temporary_path, is_pinned=True)

    def _mark_accepted(self, segmentation: Any) -> None:
        """Restrict a copy of the draft to the checked slices, if any, and replace its draft tags."""
        if self.checked_slice_indices:
            self._navigator.erase_other_slices(segmentation, self.checked_slice_indices)
        accepted_slices = self.segmentation_node.GetAttribute(_CHECKED_SLICES_ATTRIBUTE) or ALL_SLICES
        for segment_index in range(segmentation.GetNumberOfSegments()):
            segment = segmentation.GetNthSegment(segment_index)
            segment.RemoveTag(DRAFT_TAG)
            segment.SetTag(ACCEPTED_TAG, accepted_slices)

    def _set_checked_slices(self, slice_indices: Iterable[int]) -> None:
        attribute = " ".join(str(index) for index in sorted(slice_indices))
        self.segmentation_node.SetAttribute(_CHECKED_SLICES_ATTRIBUTE, attribute)
