"""The MRML scene and module logics that the Slicer application would create, built from the `slicer-core` wheel."""

import sys
from types import SimpleNamespace

import slicer
import vtk
from slicer_core import vtkITK, vtkTeem

_LOGIC_CLASS_BY_MODULE = {
    "Colors": "vtkSlicerColorLogic",
    "Volumes": "vtkSlicerVolumesLogic",
    "Terminologies": "vtkSlicerTerminologiesModuleLogic",
    "Segmentations": "vtkSlicerSegmentationsModuleLogic",
    "Sequences": "vtkSlicerSequencesLogic",
    "Tables": "vtkSlicerTablesLogic",
    "SubjectHierarchy": "vtkSlicerSubjectHierarchyModuleLogic",
}


def capture_vtk_errors():
    """Redirect VTK's output to a new buffer and return it. MRML reports errors there instead of raising them."""
    log = vtk.vtkStringOutputWindow()
    vtk.vtkOutputWindow.SetInstance(log)
    return log


def create_application_logic(temporary_directory):
    """Create `slicer.mrmlScene` and `slicer.modules`, and return the application logic."""
    # The wheel re-exports these modules' names from `slicer`, and the application does not.
    for module in (slicer.util, vtkTeem, vtkITK):
        for name, value in vars(module).items():
            if not name.startswith("_") and getattr(slicer, name, None) is value:
                delattr(slicer, name)
    sys.modules["vtkTeem"] = vtkTeem

    vtk.vtkLogger.SetStderrVerbosity(vtk.vtkLogger.VERBOSITY_OFF)
    capture_vtk_errors()  # Discards the errors about color and terminology files, which the wheel lacks.
    scene = slicer.mrmlScene = slicer.vtkMRMLScene()
    cache_manager = slicer.vtkCacheManager()
    cache_manager.SetRemoteCacheDirectory(str(temporary_directory / "cache"))
    io_manager = slicer.vtkDataIOManager()
    io_manager.SetCacheManager(cache_manager)
    scene.SetCacheManager(cache_manager)
    scene.SetDataIOManager(io_manager)

    application_logic = slicer.vtkSlicerApplicationLogic()
    application_logic.SetMRMLScene(scene)
    application_logic.SetTemporaryPath(str(temporary_directory))
    slicer.modules = SimpleNamespace()
    for name, class_name in _LOGIC_CLASS_BY_MODULE.items():
        logic = getattr(slicer, class_name)()
        logic.SetMRMLApplicationLogic(application_logic)
        logic.SetMRMLScene(scene)
        application_logic.SetModuleLogic(name, logic)
        setattr(slicer.modules, name.lower(), SimpleNamespace(logic=lambda logic=logic: logic))
    application_logic.SetColorLogic(slicer.modules.colors.logic())
    generic_colors = slicer.vtkMRMLColorTableNode()  # The application reads this color table from a file.
    generic_colors.SetTypeToLabels()
    generic_colors.SetSingletonTag("FileGenericColors.txt")
    generic_colors.SetSaveWithScene(False)
    scene.AddNode(generic_colors)
    slicer.vtkMRMLSliceNode.AddDefaultSliceOrientationPresets(scene)
    return application_logic
