"""The implementation of the Slicer module. Importing this package also registers the bundled `dcclnet_core`."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

_MODULE_DIRECTORY = Path(__file__).resolve().parents[1]
# The engine is inside the module's directory in an installed extension, and one level up in a checkout.
_ENGINE_CANDIDATES = (_MODULE_DIRECTORY / "dcclnet_core", _MODULE_DIRECTORY.parent / "dcclnet_core")
ENGINE_DIRECTORY = next(directory for directory in _ENGINE_CANDIDATES if directory.is_dir())


def _import_engine() -> None:
    """Import `dcclnet_core` by its path, so that the root of a checkout is not added to Slicer's `sys.path`."""
    spec = spec_from_file_location("dcclnet_core", ENGINE_DIRECTORY / "__init__.py")
    assert spec and spec.loader
    spec.loader.exec_module(sys.modules.setdefault("dcclnet_core", module_from_spec(spec)))


if "dcclnet_core" not in sys.modules:
    _import_engine()
