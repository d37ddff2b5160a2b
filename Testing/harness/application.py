"""Fakes of the Slicer classes that require the application. Their camelCase members all exist in Slicer 5.12."""

import os
import sys
import unittest
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import slicer
import vtk

from harness import mrml


def _import_qt():
    """Import the real PythonQt if a `qt` module is available, and otherwise its emulation in `strict_qt`."""
    os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
    if "qt" not in sys.modules and not find_spec("qt"):
        from harness import strict_qt

        sys.modules["qt"] = strict_qt.create_qt_module()
    return __import__("qt")


qt = _import_qt()
_QT_APPLICATION = qt.QApplication.instance() or qt.QApplication(["Slicer"])
qt.QApplication.setFont(qt.QFont("DejaVu Sans", 9))


class ScriptedLoadableModule:
    def __init__(self, parent):
        self.parent = parent


class ScriptedLoadableModuleWidget:
    def __init__(self, parent):
        self.parent = parent
        self.layout = parent.layout()

    def setup(self):
        pass


class ScriptedLoadableModuleLogic:
    def __init__(self):
        self.moduleName = type(self).__name__.removesuffix("Logic")

    def getParameterNode(self):
        node = slicer.mrmlScene.GetSingletonNode(self.moduleName, "vtkMRMLScriptedModuleNode")
        if not node:
            node = slicer.vtkMRMLScriptedModuleNode()
            node.SetSingletonTag(self.moduleName)
            node = slicer.mrmlScene.AddNode(node)
        return node


class ScriptedLoadableModuleTest(unittest.TestCase):
    def delayDisplay(self, message):
        print(message)


class ThreeDView:
    visible = True
    reset_count = 0

    def threeDView(self):
        return self

    def resetFocalPoint(self):
        self.reset_count += 1


class LayoutManager:
    """Provides the real logic of one slice view, and a fake 3D view that counts focal point resets."""

    threeDViewCount = 1
    layout = slicer.vtkMRMLLayoutNode.SlicerLayoutFourUpView

    def __init__(self, application_logic):
        self.three_d_view = ThreeDView()
        self.slice_logic = slicer.vtkMRMLSliceLogic()
        self.slice_logic.SetMRMLApplicationLogic(application_logic)
        self.slice_logic.SetMRMLScene(slicer.mrmlScene)
        self.slice_logic.AddSliceNode("Red").SetSaveWithScene(False)

    def sliceViewNames(self):
        return ("Red",)

    def sliceWidget(self, name):
        return SimpleNamespace(mrmlSliceNode=self.slice_logic.GetSliceNode)

    def mrmlSliceLogics(self):
        logics = vtk.vtkCollection()
        logics.AddItem(self.slice_logic)
        return logics

    def threeDWidget(self, index):
        return self.three_d_view

    def setLayout(self, layout):
        self.layout = layout
        self.three_d_view.visible = layout == slicer.vtkMRMLLayoutNode.SlicerLayoutFourUpView


class SegmentEditor:
    segmentation_node = source_volume_node = None

    def setSegmentationNode(self, node):
        self.segmentation_node = node
        self.source_volume_node = None

    def setSourceVolumeNode(self, node):
        assert self.segmentation_node, "Slicer rejects a source volume until a segmentation node is set"
        self.source_volume_node = node


class _InstanceKey(NamedTuple):
    patient_id: str
    study_uid: str
    series_uid: str
    instance_uid: str


class DicomDatabase:
    """Fakes the members of ctkDICOMDatabase that the module uses. Lists are returned as tuples, as in PythonQt."""

    isOpen = True

    def __init__(self):
        self._paths_by_key = {}

    def insert(self, path):
        import SimpleITK as sitk  # Imported lazily, because one test opens the module with SimpleITK blocked.

        reader = sitk.ImageFileReader()
        reader.SetImageIO("GDCMImageIO")
        reader.SetFileName(str(path))
        reader.ReadImageInformation()
        tags = "0010|0020", "0020|000d", "0020|000e", "0008|0018"  # The patient, study, series and instance IDs.
        key = _InstanceKey(*(reader.GetMetaData(tag).strip(" \0") for tag in tags))
        self._paths_by_key[key] = str(path)

    def patients(self):
        return tuple(dict.fromkeys(key.patient_id for key in self._paths_by_key))

    def studiesForPatient(self, patient):
        return tuple(dict.fromkeys(key.study_uid for key in self._paths_by_key if key.patient_id == patient))

    def seriesForStudy(self, study):
        return tuple(dict.fromkeys(key.series_uid for key in self._paths_by_key if key.study_uid == study))

    def filesForSeries(self, series):
        return tuple(path for key, path in self._paths_by_key.items() if key.series_uid == series)

    def fileForInstance(self, instance):
        return next((path for key, path in self._paths_by_key.items() if key.instance_uid == instance), "")


class Application:
    def __init__(self, directory):
        self.logic = mrml.create_application_logic(directory)
        self.layout_manager = LayoutManager(self.logic)
        self.reset(directory)

    def reset(self, directory):
        self.settings = qt.QSettings(str(directory / "Slicer.ini"), qt.QSettings.IniFormat)
        self.startup_environment = dict(os.environ)
        self.segment_editor = SegmentEditor()
        self.selected_module = None
        self.main_window = self.on_module_selected = None
        slicer.dicomDatabase = DicomDatabase()

    def userSettings(self):
        return self.settings

    def applicationLogic(self):
        return self.logic

    def select_module(self, name):
        self.selected_module = name
        if self.on_module_selected:
            self.on_module_selected(name)

    def get_module_widget(self, name):
        widgets = {"SegmentEditor": SimpleNamespace(editor=self.segment_editor)}
        return widgets[name]

    def layoutManager(self):
        return self.layout_manager

    def processEvents(self):
        qt.QApplication.processEvents()

    def startupEnvironment(self):
        return SimpleNamespace(keys=self.startup_environment.keys, value=self.startup_environment.get)


def start_application(directory):
    """Install the fakes, once per process. `slicer.util` is real, except for functions that need the main window."""
    application = slicer.app = Application(directory)
    scripted_module = sys.modules["slicer.ScriptedLoadableModule"] = ModuleType("slicer.ScriptedLoadableModule")
    vars(scripted_module).update(
        {name: value for name, value in globals().items() if name.startswith("ScriptedLoadableModule")}
    )
    slicer.util.selectModule = application.select_module
    slicer.util.selectedModule = lambda: application.selected_module
    slicer.util.mainWindow = lambda: application.main_window
    slicer.util.getModuleWidget = application.get_module_widget
    return application


def write_launcher(directory, python_path=sys.executable):
    """Write a fake PythonSlicer. Like the real launcher, it runs Python as a child process and forwards no signal."""
    directory.mkdir(parents=True, exist_ok=True)
    launcher = directory / "PythonSlicer"
    launcher.write_text(f'#!/bin/sh\n"{python_path}" "$@"\nexit $?\n')
    launcher.chmod(0o755)
    return launcher
