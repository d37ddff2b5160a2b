"""Lookup of a loaded volume's DICOM modality, which the NRRD copy that the engine receives does not store."""

from dcclnet_core.schemas.dataset_options import Modality
from dcclnet_core.schemas.modality_codes import MODALITY_BY_DICOM_CODE
from DCCLNetSlicerLib.scene.nodes import Node


def get_dicom_modality(volume: Node) -> Modality | None:
    """Return the modality of `volume` in the subject hierarchy, or None if it has no recognized DICOM modality."""
    hierarchy = volume.GetScene().GetSubjectHierarchyNode()
    item_id = hierarchy.GetItemByDataNode(volume)
    return MODALITY_BY_DICOM_CODE.get(hierarchy.GetItemAttribute(item_id, "DICOM.Modality")) if item_id else None
