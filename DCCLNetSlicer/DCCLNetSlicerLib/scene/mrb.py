"""Reading of Slicer scene bundles (.mrb) into a separate scene, without changing the user's scene."""

import hashlib
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import slicer

from dcclnet_core.errors import InputError
from DCCLNetSlicerLib.scene.nodes import Node

_MODULE_NAME = "DCCLNetSlicer"
_PARAMETER_NODE_CLASS = "vtkMRMLScriptedModuleNode"


def compute_bundle_hash(bundle_path: Path) -> str:
    """Hash the content of a scene bundle from the names and checksums in its zip index, without extracting it.

    Args:
        bundle_path: The .mrb file.

    Returns:
        Eight hexadecimal digits.

    Raises:
        InputError: The file is not a zip archive that contains a scene.
    """
    with _open_archive(bundle_path) as archive:
        member_checksums = [(member.filename, member.CRC) for member in archive.infolist()]
    if not any(filename.endswith(".mrml") for filename, _ in member_checksums):
        raise _create_corrupt_bundle_error(bundle_path)
    return hashlib.sha256(ascii(member_checksums).encode()).hexdigest()[:8]


@contextmanager
def open_scene_bundle(bundle_path: Path, temporary_directory: Path) -> Iterator[Node]:
    """Load a scene bundle into a separate scene, which is cleared on exit.

    Args:
        bundle_path: The .mrb file.
        temporary_directory: The directory into which Slicer extracts it.

    Yields:
        The module's parameter node in that scene: the saved one, or a new one if the bundle has none.

    Raises:
        InputError: The bundle is corrupt.
    """
    with _open_archive(bundle_path) as archive:
        if archive.testzip():  # Slicer would load corrupt voxels without an error.
            raise _create_corrupt_bundle_error(bundle_path)
    cache_manager = slicer.vtkCacheManager()
    cache_manager.SetRemoteCacheDirectory(str(temporary_directory))
    io_manager = slicer.vtkDataIOManager()
    io_manager.SetCacheManager(cache_manager)
    scene = slicer.vtkMRMLScene()
    scene.SetCacheManager(cache_manager)
    scene.SetDataIOManager(io_manager)
    slicer.mrmlScene.CopyRegisteredNodesToScene(scene)
    slicer.vtkMRMLSliceNode.AddDefaultSliceOrientationPresets(scene)
    try:
        if not scene.ReadFromMRB(str(bundle_path), False):
            raise _create_corrupt_bundle_error(bundle_path)
        parameter_node = scene.GetSingletonNode(_MODULE_NAME, _PARAMETER_NODE_CLASS)
        yield parameter_node or scene.AddNewNodeByClass(_PARAMETER_NODE_CLASS)
    finally:
        scene.Clear(True)


@contextmanager
def _open_archive(bundle_path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(bundle_path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise _create_corrupt_bundle_error(bundle_path) from error


def _create_corrupt_bundle_error(bundle_path: Path) -> InputError:
    return InputError(
        "corrupt-scene-bundle",
        "{path} cannot be read as a Slicer scene: it is damaged or truncated. Copy or save it again.",
        path=bundle_path,
    )
