"""Messages that keep their template and parameters, so that each interface can render them in its own terms."""

import math
from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum
from numbers import Integral, Real
from pathlib import PurePath
from types import MappingProxyType
from typing import Any, Self


class Hint(StrEnum):
    """Base class of remedies. A member's name is its code, and its value is the command line's text."""


class Message(str):
    """A formatted `str` that also keeps the template and the parameters that it was formatted from.

    Concatenating a `Message`, or formatting it in an f-string, gives a plain `str`. To keep the parameters, pass it as
    a parameter of another `Message`, or use `join_messages`.

    Args:
        template: A `str.format` template with named fields. Values never go into the template itself.
        **parameters: The value of each field. A value may be a `Hint`, a `Message` or an `EngineError`. JSON stores
            other objects, except numbers and None, as text, so fields may have only numeric format specifications.
    """

    template: str
    parameters: dict[str, Any]

    def __new__(cls, template: str, /, **parameters: Any) -> Self:
        parameters = {name: _unwrap_error(value) for name, value in parameters.items()}
        message = super().__new__(cls, template.format(**parameters))
        message.template = template
        message.parameters = parameters
        return message

    def __getnewargs_ex__(self) -> tuple[tuple[str], dict[str, Any]]:
        return (self.template,), self.parameters


class _DecodedHint(str):
    """A hint read from JSON. Its code may come from another version, and so may not be a member of any `Hint`."""

    name: str


def join_messages(separator: str, parts: Iterable[object]) -> Message:
    """Join `parts`, keeping each as a parameter. `separator` is part of the template, so it must contain no braces."""
    parameters = {f"part{index}": part for index, part in enumerate(parts)}
    return Message(separator.join(f"{{{name}}}" for name in parameters), **parameters)


def render_message(
    message: str, hints: Mapping[str, str], display_names: Mapping[Any, str] = MappingProxyType({})
) -> str:
    """Format `message` again with another interface's hints and file names.

    Args:
        message: A `Message`. A plain `str` is returned unchanged.
        hints: The text of each hint, by its code. Hints that are not listed keep their text.
        display_names: The text to show in place of a parameter that is one of these paths.

    Returns:
        The formatted text.
    """
    names = {str(path): name for path, name in display_names.items()}

    def render_value(value: Any) -> Any:
        if isinstance(value, Hint | _DecodedHint):
            return hints.get(value.name, value)
        if isinstance(value, Message):
            return value.template.format(**{name: render_value(item) for name, item in value.parameters.items()})
        if isinstance(value, str | PurePath):
            return names.get(str(value), value)
        return value

    return render_value(message)


def attach_templates(record: dict[str, Any]) -> dict[str, Any]:
    """Prepare a record for JSON, which stores a `Message` as plain text.

    Args:
        record: JSON data with messages at any depth.

    Returns:
        `record` and, if a message has parameters, the key `templates`: each message's template, by its text.
    """
    templates = {str(message): _encode_parameter(message) for message in _find_messages(record)}
    if not templates:
        return record
    return record | {"templates": templates}


def restore_messages(record: dict[str, Any]) -> dict[str, Any]:
    """Invert `attach_templates` on a record that was read from JSON.

    Messages are identified by their text, so any other value with equal text also becomes a `Message`. It remains a
    `str` with the same value.

    Args:
        record: JSON data. Without the key `templates`, as in files from before that key existed, it is unchanged.

    Returns:
        The record without `templates`.
    """
    messages = {text: _decode_parameter(data) for text, data in record.get("templates", {}).items()}
    if not messages:
        return record

    def restore_value(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: restore_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [restore_value(item) for item in value]
        if isinstance(value, str):
            return messages.get(value, value)
        return value

    return restore_value({key: record[key] for key in record if key != "templates"})


def _find_messages(value: object) -> Iterator[Message]:
    if isinstance(value, Message) and value.parameters:
        yield value
    elif isinstance(value, dict):
        for item in value.values():
            yield from _find_messages(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _find_messages(item)


def _encode_parameter(value: object) -> Any:
    if isinstance(value, Hint | _DecodedHint):
        return {"hint": value.name, "text": str(value)}
    if isinstance(value, Message):
        parameters = {name: _encode_parameter(item) for name, item in value.parameters.items()}
        return {"template": value.template, "parameters": parameters}
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        if math.isfinite(value):
            return float(value)
        return {"float": str(float(value))}  # JSON has no NaN or infinity
    return str(value)


def _decode_parameter(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    if "float" in data:
        return float(data["float"])
    if "hint" in data:
        hint = _DecodedHint(data["text"])
        hint.name = data["hint"]
        return hint
    return Message(data["template"], **{name: _decode_parameter(item) for name, item in data["parameters"].items()})


def _unwrap_error(value: Any) -> Any:
    """Replace an exception by its message, which keeps its parameters and releases its traceback."""
    if not isinstance(value, BaseException):
        return value
    if value.args and isinstance(value.args[0], Message):
        return value.args[0]
    return str(value)
