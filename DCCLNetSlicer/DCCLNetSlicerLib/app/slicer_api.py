"""The adapter for APIs that exist only in the Slicer application. Each call cites its source file in Slicer 5.12."""

import shutil
from collections.abc import Iterator
from typing import Any

import slicer

from dcclnet_core.errors import EngineError

TORCH_INDEX_URL = "https://download.pytorch.org/whl/"
"""The package index that light-the-torch, the installer of the PyTorch extension, uses."""
# The packages that Slicer ships: SuperBuild/External_python-*.cmake, External_SimpleITK.cmake and External_VTK.cmake.
BUNDLED_PACKAGES = (
    "certifi",
    "cffi",
    "chardet",
    "charset-normalizer",
    "couchdb",
    "cryptography",
    "dcmqi",
    "Deprecated",
    "dicomweb-client",
    "gitdb",
    "GitPython",
    "highdicom",
    "idna",
    "numpy",
    "packaging",
    "pillow",
    "pycparser",
    "pydicom",
    "PyGithub",
    "pyjpegls",
    "PyJWT",
    "PyNaCl",
    "pyparsing",
    "python-dateutil",
    "requests",
    "retrying",
    "scipy",
    "setuptools",
    "SimpleITK",
    "six",
    "smmap",
    "typing_extensions",
    "urllib3",
    "vtk",
    "wheel",
    "wrapt",
)


def get_setting(key: str) -> str:
    """Return the module's user setting `key`, or an empty string if it is not set."""
    # Base/QTCore/qSlicerCoreApplication.h
    return str(slicer.app.userSettings().value(f"DCCLNetSlicer/{key}", ""))


def set_setting(key: str, value: str) -> None:
    """Store `value` as the module's user setting `key`."""
    slicer.app.userSettings().setValue(f"DCCLNetSlicer/{key}", value)


def process_events() -> None:
    """Process pending Qt events."""
    slicer.app.processEvents()


def find_slicer_python() -> str:
    """Return the path of the `PythonSlicer` launcher.

    Raises:
        EngineError: The launcher is not on `PATH`.
    """
    # executePythonModule in Base/Python/slicer/util.py uses the same lookup.
    python_path = shutil.which("PythonSlicer")
    if not python_path:
        raise EngineError(
            "slicer-python-not-found",
            "Slicer's Python executable, PythonSlicer, was not found. "
            "Reinstall Slicer, or use another Python environment.",
        )
    return python_path


def get_startup_environment() -> dict[str, str]:
    """Return the environment variables as they were before Slicer's launcher modified them."""
    # Base/Python/slicer/util.py
    return slicer.util.startupEnvironment()


def create_torch_installer() -> Any:
    """Create the PyTorch extension's `PyTorchUtilsLogic`.

    Raises:
        EngineError: The extension is not installed.
    """
    # PyTorchUtils/PyTorchUtils.py in SlicerPyTorch. Importing that module does not import torch; `installTorch` does.
    try:
        from PyTorchUtils import PyTorchUtilsLogic
    except ImportError as error:
        raise EngineError(
            "pytorch-extension-missing",
            "Set-up needs Slicer's PyTorch extension. Install it in View > Extensions Manager, restart Slicer, "
            "and press Set up again.",
        ) from error
    return PyTorchUtilsLogic()


def iterate_dicom_studies() -> Iterator[tuple[str, list[list[str]]]]:
    """Yield the patient's database key and the file paths of each series, for every study in the DICOM database."""
    # loadPatientByUID and loadSeriesByUID in Modules/Scripted/DICOMLib/DICOMUtils.py make the same queries of
    # ctkDICOMDatabase.
    database = _get_dicom_database()
    if not database:
        return
    for patient in database.patients():
        for study in database.studiesForPatient(patient):
            yield patient, [list(database.filesForSeries(series)) for series in database.seriesForStudy(study)]


def find_dicom_file(volume: Any) -> str:
    """Return the path of one DICOM file of `volume`, or an empty string if the DICOM module did not load it."""
    # Modules/Scripted/DICOMPlugins/DICOMScalarVolumePlugin.py sets the attribute.
    instance_uids = (volume.GetAttribute("DICOM.instanceUIDs") or "").split()
    database = _get_dicom_database()
    return database.fileForInstance(instance_uids[0]) if instance_uids and database else ""


def _get_dicom_database() -> Any:
    database = getattr(slicer, "dicomDatabase", None)  # Slicer may be built or started without DICOM support.
    return database if database and database.isOpen else None


def show_in_slice_views(volume: Any) -> None:
    """Make `volume` the only layer of the slice views, and fit and rotate the views to it."""
    # Base/Python/slicer/util.py
    has_views = bool(slicer.app.layoutManager())
    slicer.util.setSliceViewerLayers(
        background=volume, foreground=None, label=None, fit=has_views, rotateToVolumePlane=has_views
    )


def center_3d_view() -> None:
    """Center every 3D view on its content. If none is visible, switch to the four-up layout first."""
    # Base/QTGUI/qSlicerApplication.h, Libs/MRML/Widgets/qMRMLLayoutManager.h and qMRMLThreeDView.h
    layout_manager = slicer.app.layoutManager()
    if not layout_manager:
        return
    widgets = [layout_manager.threeDWidget(index) for index in range(layout_manager.threeDViewCount)]
    if not any(widget.visible for widget in widgets):
        layout_manager.setLayout(slicer.vtkMRMLLayoutNode.SlicerLayoutFourUpView)
    for index in range(layout_manager.threeDViewCount):
        layout_manager.threeDWidget(index).threeDView().resetFocalPoint()


def open_in_segment_editor(segmentation: Any, volume: Any) -> None:
    """Switch to Segment Editor and select the node `segmentation`, with `volume` as its source volume."""
    # Modules/Scripted/SegmentEditor/SegmentEditor.py and qMRMLSegmentEditorWidget.h
    slicer.util.selectModule("SegmentEditor")
    editor = slicer.util.getModuleWidget("SegmentEditor").editor
    editor.setSegmentationNode(segmentation)
    editor.setSourceVolumeNode(volume)


def is_segment_editor_active() -> bool:
    """Return whether Segment Editor is the selected module."""
    # Base/Python/slicer/util.py
    return bool(slicer.util.selectedModule() == "SegmentEditor")


def select_dcclnet_module() -> None:
    """Switch to the DCCLNet module, if Slicer has a main window."""
    # Base/Python/slicer/util.py
    if get_main_window():
        slicer.util.selectModule("DCCLNetSlicer")


def get_main_window() -> Any:
    """Return Slicer's main window, or None if Slicer was started with `--no-main-window`."""
    # Base/Python/slicer/util.py
    return slicer.util.mainWindow()


def show_table(table: Any) -> None:
    """Show the node `table` in a table view, adding such a view to the layout if necessary."""
    # This follows showTable in Modules/Scripted/SegmentStatistics/SegmentStatistics.py.
    if layout_manager := slicer.app.layoutManager():
        layout_manager.setLayout(slicer.modules.tables.logic().GetLayoutWithTable(layout_manager.layout))
    slicer.app.applicationLogic().GetSelectionNode().SetActiveTableID(table.GetID())
    slicer.app.applicationLogic().PropagateTableSelection()
