"""Read the engine's `requirements.txt`, and compare requirements with the installed versions using `packaging`.

These functions also run before the requirements are installed, so they import `packaging` on first use, and fall back
to the copy inside pip.
"""

from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType

_REQUIREMENTS_PATH = Path(__file__).parents[1] / "requirements.txt"


def read_requirements() -> list[str]:
    """Return the engine's requirements, each in the form `name>=version`."""
    return _REQUIREMENTS_PATH.read_text(encoding="utf-8").split()


def get_torch_requirement() -> str:
    """Return the entry of `read_requirements` for torch."""
    return next(requirement for requirement in read_requirements() if requirement.startswith("torch>"))


def is_requirement_satisfied(requirement: str) -> bool:
    """Check whether the installed version of a package satisfies a requirement.

    Args:
        requirement: A requirement such as `torch>=2.6`. Only release numbers are compared, so the versions
            `2.6.0+cu126` and `2.6.0.dev1` both satisfy that example.

    Returns:
        False also if the version is invalid, or cannot be compared because neither `packaging` nor pip is installed.
    """
    return _find_satisfying_package(requirement) is not None


def pin_if_satisfied(requirement: str) -> str:
    """Return `name==version` if the installed version satisfies `requirement`, and otherwise `requirement`."""
    package_name = _find_satisfying_package(requirement)
    return f"{package_name}=={metadata.version(package_name)}" if package_name else requirement


def _find_satisfying_package(requirement: str) -> str | None:
    """Return the name of the package in `requirement` if its installed version satisfies it."""
    try:
        requirements_module = _import_packaging_module("requirements")
        version_module = _import_packaging_module("version")
    except ImportError:
        return None
    parsed_requirement = requirements_module.Requirement(requirement)
    try:
        release = version_module.Version(metadata.version(parsed_requirement.name)).base_version
    except (metadata.PackageNotFoundError, version_module.InvalidVersion):
        return None
    return parsed_requirement.name if release in parsed_requirement.specifier else None


def _import_packaging_module(module_name: str) -> ModuleType:
    try:
        return import_module(f"packaging.{module_name}")
    except ImportError:  # a new virtual environment has only pip
        return import_module(f"pip._vendor.packaging.{module_name}")
