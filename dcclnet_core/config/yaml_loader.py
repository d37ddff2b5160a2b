"""A YAML loader that keeps every scalar as a string, so that each key decides how to parse `007`, `no` or `1e-3`."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from dcclnet_core.errors import InputError


class _StringScalarLoader(yaml.BaseLoader):
    """A loader without implicit types, which also rejects duplicate keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)


def is_yaml_null(value: object) -> bool:
    """Return whether `value` is None or one of YAML's spellings of null."""
    return value is None or (isinstance(value, str) and value.strip().lower() in ("", "~", "null"))


def read_yaml(path: Path) -> Any:
    """Parse a YAML file.

    Args:
        path: A file in UTF-8, or in UTF-16 with a byte order mark.

    Returns:
        Nested dictionaries, lists and strings, or None for an empty file.

    Raises:
        InputError: The file cannot be read, is not valid YAML, or has a duplicate key.
    """
    try:
        return yaml.load(path.read_bytes(), Loader=_StringScalarLoader)
    except OSError as error:
        raise InputError(
            "file-inaccessible", "Cannot read {path}: {cause}. Check the path.", path=path, cause=error.strerror
        ) from error
    except yaml.MarkedYAMLError as error:
        location = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(
            "invalid-yaml",
            "{path}{location} is not valid YAML: {cause}. Indent with spaces, give each key once, "
            "and put Windows paths in single quotes or none.",
            path=path,
            location=location,
            cause=error.problem,
        ) from error
    except yaml.YAMLError as error:
        raise InputError(
            "invalid-text-encoding", "{path} is not readable as text. Save it as YAML in UTF-8.", path=path
        ) from error
