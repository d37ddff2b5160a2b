"""A scan whose voxels are read from volume nodes instead of files."""

from collections.abc import Hashable
from dataclasses import dataclass

from dcclnet_core.errors import InputError
from DCCLNetSlicerLib.scene import geometry, nodes
from DCCLNetSlicerLib.scene.nodes import Node


@dataclass(frozen=True)
class SceneScan:
    """One frame of a scan in the scene, with all its modalities.

    Attributes:
        node: The volume node of the first modality.
        sequence_index: The index value of the frame if the nodes are sequence proxy nodes, otherwise None.
        modality_nodes: The volume nodes of the other modalities (MR sequences).
    """

    node: Node
    sequence_index: str | None = None
    modality_nodes: tuple[Node, ...] = ()

    @property
    def exists(self) -> bool:
        """Whether every node is still in the scene and still has the frame."""
        return all(nodes.is_in_scene(node) and self._has_frame(node) for node in (self.node, *self.modality_nodes))

    def compute_change_token(self) -> Hashable:
        """Return a value that changes when any modality is modified, or is moved relative to the first."""
        return tuple(
            nodes.compute_change_token(node, self.node, self.sequence_index)
            for node in (self.node, *self.modality_nodes)
        )

    def get_volume_nodes(self) -> list[Node]:
        """Return the node that holds the frame's voxels for each modality, all in the coordinates of the first.

        Raises:
            InputError: The modalities have different parent transforms.
        """
        for modality_node in self.modality_nodes:
            if geometry.get_transform_between(modality_node, self.node):
                raise InputError(
                    "transform-mismatch",
                    "{modality_name} and {scan_name} are sequences of one scan, but are under different transforms. "
                    "Harden the transforms in the Data module.",
                    modality_name=nodes.get_display_name(modality_node),
                    scan_name=nodes.get_display_name(self.node),
                )
        return [nodes.get_frame(node, self.sequence_index) for node in (self.node, *self.modality_nodes)]

    def _has_frame(self, node: Node) -> bool:
        if self.sequence_index is None:
            return True
        return bool(nodes.find_sequence_node(node) and nodes.get_frame(node, self.sequence_index))
