"""Creation of read-only MRML table nodes."""

import math
from collections.abc import Sequence

import slicer
import vtk

from DCCLNetSlicerLib.scene.nodes import Node


def create_table_node(name: str, header: Sequence[str], rows: Sequence[Sequence[str | float | None]]) -> Node:
    """Add a locked table node to the scene.

    Args:
        name: The node name. A number is appended if it is taken.
        header: The title of each column.
        rows: At least one row. A column is textual if its first cell is a `str`; otherwise None is stored as NaN.

    Returns:
        The new `vtkMRMLTableNode`.
    """
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLTableNode", slicer.mrmlScene.GenerateUniqueName(name))
    for title, *cells in zip(header, *rows, strict=True):
        column = vtk.vtkStringArray() if isinstance(cells[0], str) else vtk.vtkDoubleArray()
        column.SetName(title)
        for cell in cells:
            column.InsertNextValue(math.nan if cell is None else cell)
        node.AddColumn(column)
    node.SetUseColumnTitleAsColumnHeader(True)
    node.SetLocked(True)
    return node
