"""Convert dataclass records to and from dictionaries whose keys do not depend on field names.

A missing key takes its field's default, and is an error if there is none. An unknown key is an error.
`stored_options` changes either rule for one record type.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from enum import Enum
from functools import cache, partial
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, cast, get_args, get_origin, get_type_hints

_Record = TypeVar("_Record")
_Converter = Callable[[Any], Any] | None
"""A function that encodes or decodes one value, or None if the value needs no conversion."""


@dataclass
class _Schema:
    field_names: dict[str, str]
    """The field name of each stored key, in the order in which the fields are declared."""
    type_name: str | None = None
    required_keys: frozenset[str] = frozenset()
    ignore_unknown_keys: bool = False
    omitted_defaults: Mapping[str, Any] = field(default_factory=dict)
    """The default of each key that is written only if it has another value."""


_SCHEMAS: dict[type, _Schema] = {}


def stored_keys(*names: str, **keys: str | None) -> Callable[[type[_Record]], type[_Record]]:
    """Declare the stored key of every field of a dataclass. Apply it above `@dataclass`.

    Args:
        *names: The fields whose key equals their name.
        **keys: The key of each other field, or None for a field that is not stored.

    Returns:
        A class decorator. It raises `TypeError` unless fields and keys correspond one to one.
    """

    def register(record_type: Any) -> Any:
        field_names = [record_field.name for record_field in fields(record_type)]
        declared_names = [*names, *keys]
        if sorted(declared_names) != sorted(field_names):
            raise TypeError(
                f"stored_keys declares {declared_names}, but {record_type.__name__} has fields {field_names}."
            )
        names_by_key: dict[str, str] = {}
        for name in field_names:
            key = keys.get(name, name)
            if key in names_by_key:
                raise TypeError(f"stored_keys gives two fields of {record_type.__name__} the same key {key!r}.")
            if key is not None:
                names_by_key[key] = name
        _SCHEMAS[record_type] = _Schema(names_by_key)
        return record_type

    return register


def stored_options(
    *,
    type_name: str | None = None,
    required_keys: Collection[str] = (),
    ignore_unknown_keys: bool = False,
    keys_omitted_at_default: Collection[str] = (),
) -> Callable[[type[_Record]], type[_Record]]:
    """Set the options of one record type. Apply it above `@stored_keys`.

    Args:
        type_name: The name that `format_hash_input` writes. It must not change when the class is renamed.
        required_keys: Stored keys that `decode` requires although their fields have defaults.
        ignore_unknown_keys: Whether `decode` skips keys that belong to no field.
        keys_omitted_at_default: Stored keys that are omitted while they have their field's default, so that adding
            such a field changes no existing file or hash.

    Returns:
        A class decorator. It raises `TypeError` if one of `required_keys` is not a stored key.
    """

    def register(record_type: type[_Record]) -> type[_Record]:
        field_names = _get_schema(record_type).field_names
        if unknown_keys := set(required_keys) - field_names.keys():
            raise TypeError(f"required_keys has {sorted(unknown_keys)}, which {record_type.__name__} does not store.")
        defaults = {key: getattr(record_type, field_names[key]) for key in keys_omitted_at_default}
        _SCHEMAS[record_type] = _Schema(field_names, type_name, frozenset(required_keys), ignore_unknown_keys, defaults)
        return record_type

    return register


def encode(record: object) -> dict[str, Any]:
    """Convert a record to a dictionary.

    Args:
        record: An instance of a class with `@stored_keys`.

    Returns:
        Its values by stored key, in field order. Nested records become dictionaries, enum members their values, and
        sets sorted lists. Other values, including tuples and paths, are shared with `record` and left to the writer.

    Raises:
        TypeError: The type of `record`, or of a nested record, has no stored keys.
    """
    record_type: type = type(record)
    converters = _build_field_converters(record_type, is_decoding=False)
    return {
        key: convert(value) if (convert := converters[key][1]) else value for key, value in _list_stored_values(record)
    }


def decode(record_type: type[_Record], data: Mapping[str, Any]) -> _Record:
    """Build a record from the result of `encode`, or from its JSON form.

    Args:
        record_type: A class with `@stored_keys`. Its type hints determine how each value is converted.
        data: The values by stored key.

    Returns:
        The record. Fields that are not stored have their defaults.

    Raises:
        TypeError: A required key is missing, a key is unknown, or a value has the wrong structure.
        ValueError: A value is invalid for an integer, an enum or a tuple of fixed length.
    """
    schema = _get_schema(record_type)
    converters = _build_field_converters(cast(type, record_type), is_decoding=True)
    values = {}
    for key, value in _get_items(data):
        if key in converters:
            name, convert = converters[key]
            values[name] = convert(value) if convert else value
        elif not schema.ignore_unknown_keys:
            raise TypeError(f"{record_type.__name__} has no stored key {key!r}.")
    if missing_keys := schema.required_keys.difference(data):
        raise TypeError(f"{record_type.__name__} requires the keys {sorted(missing_keys)}.")
    return record_type(**values)


def replace_by_keys(record: _Record, changes: Mapping[str, Any]) -> _Record:
    """Copy a record as `dataclasses.replace` does, with the fields identified by their stored keys.

    Args:
        record: An instance of a class with `@stored_keys`.
        changes: The new values by stored key. They are not converted.

    Returns:
        The modified copy.

    Raises:
        KeyError: A key of `changes` is not a stored key.
    """
    field_names = _get_schema(type(record)).field_names
    return replace(record, **{field_names[key]: value for key, value in changes.items()})  # type: ignore[type-var]


def format_hash_input(value: object) -> str:
    """Format a value as `ascii` does, with stored keys and type names in place of identifiers.

    Args:
        value: A record, a scalar, or nested tuples and lists of them.

    Returns:
        Text for a cache key or a change token, which renaming a field or a class does not change.

    Raises:
        TypeError: The type of a record has no `type_name` in `@stored_options`.
    """
    if isinstance(value, list):
        return f"[{', '.join(map(format_hash_input, value))}]"
    if isinstance(value, tuple):
        items = ", ".join(map(format_hash_input, value))
        return f"({items},)" if len(value) == 1 else f"({items})"
    if not is_dataclass(value):
        return ascii(value)
    schema = _get_schema(type(value))
    if schema.type_name is None:
        raise TypeError(f"{type(value).__name__} cannot be hashed without a type_name in @stored_options.")
    items = ", ".join(f"{key}={format_hash_input(item)}" for key, item in _list_stored_values(value))
    return f"{schema.type_name}({items})"


def _list_stored_values(record: object) -> list[tuple[str, Any]]:
    schema = _get_schema(type(record))
    values = [(key, getattr(record, name)) for key, name in schema.field_names.items()]
    defaults = schema.omitted_defaults
    return [(key, value) for key, value in values if key not in defaults or value != defaults[key]]


def _get_schema(record_type: type) -> _Schema:
    if record_type not in _SCHEMAS:
        raise TypeError(f"{record_type.__name__} has no @stored_keys decorator.")
    return _SCHEMAS[record_type]


def _get_items(data: object) -> Collection[tuple[Any, Any]]:
    if not isinstance(data, dict | Mapping):  # dict first, because the check for an abstract class is slow
        raise TypeError(f"Expected a mapping, but got {type(data).__name__}.")
    return data.items()


@cache  # type hints are resolved on first use, which keeps imports fast
def _build_field_converters(record_type: type, is_decoding: bool) -> dict[str, tuple[str, _Converter]]:
    field_names = _get_schema(record_type).field_names
    hints = get_type_hints(record_type)
    return {key: (name, _build_converter(hints[name], is_decoding)) for key, name in field_names.items()}


def _build_converter(hint: Any, is_decoding: bool) -> _Converter:
    origin = get_origin(hint)
    arguments = get_args(hint)
    if origin in (Union, UnionType):
        return _build_optional_converter(hint, is_decoding)
    if origin in (dict, Mapping):
        return _build_mapping_converter(arguments, is_decoding)
    if origin is tuple and Ellipsis not in arguments:
        return _build_fixed_tuple_converter(arguments, is_decoding)
    if origin in (tuple, list, set, frozenset, Sequence):
        return _build_collection_converter(list if origin is Sequence else origin, arguments[0], is_decoding)
    if isinstance(hint, type) and is_dataclass(hint):
        return partial(decode, hint) if is_decoding else encode
    if isinstance(hint, type) and issubclass(hint, Enum):
        return hint if is_decoding else lambda member: hint(member).value
    if is_decoding and hint is int:
        return lambda value: value if isinstance(value, int) else int(value)
    return Path if is_decoding and hint is Path else None


def _build_optional_converter(hint: Any, is_decoding: bool) -> _Converter:
    members = [member for member in get_args(hint) if member is not NoneType]
    converters = [_build_converter(member, is_decoding) for member in members]
    if len(members) > 1 and any(converters):
        raise TypeError(f"The union {hint} is ambiguous. Only one type and None are supported.")
    convert = converters[0]
    if convert is None:
        return None
    if is_decoding and (members[0] is Path or is_dataclass(members[0])):  # an empty path or record decodes to None
        return lambda value: convert(value) if value else None
    return lambda value: None if value is None else convert(value)


def _build_mapping_converter(hints: Sequence[Any], is_decoding: bool) -> _Converter:
    converters = [_build_converter(hint, is_decoding) for hint in hints]
    if not any(converters):
        return None
    convert_key, convert_value = (convert or _return_unchanged for convert in converters)
    return lambda mapping: {convert_key(key): convert_value(value) for key, value in _get_items(mapping)}


def _build_fixed_tuple_converter(hints: Sequence[Any], is_decoding: bool) -> _Converter:
    converters = [_build_converter(hint, is_decoding) for hint in hints]
    if not (is_decoding or any(converters)):
        return None
    return lambda items: tuple(
        convert(item) if convert else item for convert, item in zip(converters, items, strict=True)
    )


def _build_collection_converter(collection_type: Any, item_hint: Any, is_decoding: bool) -> _Converter:
    convert = _build_converter(item_hint, is_decoding)
    if not is_decoding and collection_type in (set, frozenset):
        collection_type = sorted
    elif not (is_decoding or convert):
        return None
    return (lambda items: collection_type(map(convert, items))) if convert else collection_type


def _return_unchanged(value: Any) -> Any:
    return value
