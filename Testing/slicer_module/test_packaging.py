"""Packaging of the extension: CMake file lists, module discovery and the catalog entry."""

import ast
import json
import os
import re
import shutil
from types import SimpleNamespace

import pytest

from harness.user import MODULE_PATH, load_module
from support import REPOSITORY_ROOT, run_python

# This script blocks imports of the engine's dependencies, opens the module, and loads and checks the sample scans.
OPEN_MODULE_SCRIPT = """
import sys
from pathlib import Path
sys.path.remove("")
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in getattr(finder, "__module__", "")]
from harness import application
application.start_application(Path(sys.argv[2]))
for name in ("torch", "timm", "h5py", "yaml", "matplotlib", "nibabel", "safetensors", "huggingface_hub", "SimpleITK"):
    sys.modules[name] = None
from harness.user import SimulatedUser, load_module
load_module(Path(sys.argv[1]))
assert "DCCLNetSlicerLib" not in sys.modules, "imported as Slicer starts"
user = SimulatedUser(Path(sys.argv[1]))
user.controller.setup_presenter.inspection_task_runner.cancel()
user.click(user.data.samples_button)
user.wait_until_idle()
print({row[-1] for row in user.get_table_rows()}, user.get_messages(), sys.modules["dcclnet_core"].__file__)
user.quit()
"""


def list_installed_files(directory):
    """Return the files that the directory's CMakeLists.txt installs."""
    file_lists = re.findall(
        r"set\(\w+_(?:SCRIPTS|RESOURCES)\s(.*?)\)", (directory / "CMakeLists.txt").read_text(), re.DOTALL
    )
    return sorted(" ".join(file_lists).split())


def list_source_files(directory, base_directory):
    paths = [path for path in directory.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    return sorted(path.relative_to(base_directory).as_posix() for path in paths if path.name != "CMakeLists.txt")


def test_cmake_lists_exactly_the_source_files():
    assert list_installed_files(REPOSITORY_ROOT) == list_source_files(REPOSITORY_ROOT / "dcclnet_core", REPOSITORY_ROOT)
    assert list_installed_files(MODULE_PATH.parent) == list_source_files(MODULE_PATH.parent, MODULE_PATH.parent)


@pytest.mark.parametrize("layout", ["checkout", "installed"])
def test_module_runs_without_importing_engine_dependencies(layout, tmp_path):
    extension_directory = tmp_path / "Zoë's extensions"
    module_directory = extension_directory / "DCCLNetSlicer" if layout == "checkout" else extension_directory
    for source, target in ((REPOSITORY_ROOT, extension_directory), (MODULE_PATH.parent, module_directory)):
        for name in list_installed_files(source):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, target / name)
    python_path = os.pathsep.join(filter(None, (str(REPOSITORY_ROOT / "Testing"), os.environ.get("PYTHONPATH"))))
    status, output = run_python(
        "-c", OPEN_MODULE_SCRIPT, module_directory / MODULE_PATH.name, tmp_path, PYTHONPATH=python_path
    )
    assert status == 0 and f"{{'OK'}} [] {extension_directory / 'dcclnet_core'}" in output, output


def test_drag_and_drop_discovers_only_the_module():
    """This applies the rules of ModuleInfo.findModules, which searches one directory level deep."""
    assert [path.name for path in MODULE_PATH.parent.glob("*.py")] == [MODULE_PATH.name]
    assert list(REPOSITORY_ROOT.glob("*.py")) == []
    classes = [node for node in ast.parse(MODULE_PATH.read_text("ascii")).body if isinstance(node, ast.ClassDef)]
    assert {node.name: [base.id for base in node.bases] for node in classes} == {
        f"DCCLNetSlicer{suffix}": [f"ScriptedLoadableModule{suffix}"] for suffix in ("", "Logic", "Widget", "Test")
    }


def test_catalog_entry_matches_cmake():
    entry = json.loads((REPOSITORY_ROOT / "DCCLNetSlicer.json").read_bytes())
    cmake = (REPOSITORY_ROOT / "CMakeLists.txt").read_text()
    assert "project(DCCLNetSlicer)" in cmake
    assert entry["build_dependencies"] == re.findall(r'EXTENSION_DEPENDS "(\w+)"', cmake) == ["PyTorch"]


def test_help_cites_paper_and_states_research_use():
    module_metadata = SimpleNamespace()
    load_module().DCCLNetSlicer(module_metadata)
    assert (
        "research use only" in module_metadata.helpText
        and "10.3390/jimaging10050118" in module_metadata.acknowledgementText
    )
