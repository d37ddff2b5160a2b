"""Source file headers of loaded volumes, from which the engine corrects voxel sizes that Slicer misreads."""

import json
from pathlib import Path

import numpy as np
import slicer
import vtk

from dcclnet_core.storage.external.source_header import read_source_header
from DCCLNetSlicerLib.scene import nodes
from DCCLNetSlicerLib.scene.nodes import Node

_HEADER_ATTRIBUTE = "DCCLNet.SourceHeader"


def store_source_header(node: Node, path: Path) -> None:
    """Store the result of `read_source_header` for `path`, unless it is empty, as an attribute of `node`.

    The file cannot be read later instead, because saving the volume or the scene rewrites it in Slicer's geometry.
    """
    if header := read_source_header(path):
        node.SetAttribute(_HEADER_ATTRIBUTE, header)


def describe_source(scan: Node) -> str:
    """Return the value of `SOURCE_HEADER_KEY` for copies of `scan` and of its labels, or an empty string."""
    storable_node = nodes.find_sequence_node(scan) or scan
    path = nodes.get_storage_path(storable_node)
    if path and not storable_node.GetAttribute(_HEADER_ATTRIBUTE):
        store_source_header(storable_node, path)
    header = storable_node.GetAttribute(_HEADER_ATTRIBUTE)
    if not header:
        return ""
    ijk_to_ras = vtk.vtkMatrix4x4()
    scan.GetIJKToRASMatrix(ijk_to_ras)
    ijk_to_lps = np.diag([-1, -1, 1]) @ slicer.util.arrayFromVTKMatrix(ijk_to_ras)[:3, :3]
    return json.dumps({"header": header, "size": scan.GetImageData().GetDimensions(), "steps": ijk_to_lps.tolist()})
