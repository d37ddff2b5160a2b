"""Load a `Recipe` from a built-in name or a YAML file, and apply the user's overrides."""

from collections.abc import Mapping
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from dcclnet_core.config.pretrained import PRETRAINED_WEIGHTS
from dcclnet_core.config.recipe import BUILT_IN_RECIPES, BUILT_IN_WEIGHTS_SOURCES, Recipe
from dcclnet_core.config.yaml_loader import is_yaml_null, read_yaml
from dcclnet_core.errors import InputError, format_suggestion

_SETTING_TYPES = {name: type_hint for name, type_hint in get_type_hints(Recipe).items() if name != "name"}
_TRUE_STRINGS = ("true", "yes", "on", "1")
_FALSE_STRINGS = ("false", "no", "off", "0")


def create_budget_overrides(minutes: float | None, steps: int | None) -> dict[str, float]:
    """Return the recipe overrides for a budget of `minutes` or `steps`. An argument that is None is omitted."""
    return {name: value for name, value in (("minutes", minutes), ("steps", steps)) if value is not None}


def load_recipe(source: str | Path = "auto", overrides: Mapping[str, object] | None = None) -> Recipe:
    """Load and validate a recipe.

    Args:
        source: One of `BUILT_IN_RECIPES`, or a YAML file. A file inherits from its `base`, which defaults to `auto`,
            and its relative paths are resolved against its directory.
        overrides: Values by setting name, typed or as strings. Relative paths are resolved against the working
            directory.

    Returns:
        The recipe, which is named `custom` if it comes from a file.

    Raises:
        InputError: The file cannot be read, or a setting is unknown or has an invalid value.
    """
    settings = _apply_overrides(
        _read_settings(str(source)), overrides or {}, origin="the settings", base_directory=Path.cwd()
    )
    return Recipe(name=str(source) if source in BUILT_IN_RECIPES else "custom", **settings)


def _read_settings(source: str) -> dict[str, Any]:
    path = Path(__file__).with_name(f"{source}.yaml") if source in BUILT_IN_RECIPES else Path(source)
    if not path.is_file():
        raise InputError(
            "recipe-not-found",
            "Recipe '{recipe}' is neither built in nor a YAML file. {suggestion}",
            recipe=source,
            suggestion=format_suggestion(source, BUILT_IN_RECIPES),
        )
    raw_settings = read_yaml(path) or {}
    if not isinstance(raw_settings, dict):
        raise InputError("invalid-recipe", "{path} is not a recipe. Write one 'setting: value' per line.", path=path)
    base_name = str(raw_settings.pop("base", "auto")).lower()
    if base_name not in BUILT_IN_RECIPES:
        raise InputError(
            "invalid-recipe-base",
            "{path}: '{base}' cannot be a base. {suggestion}",
            path=path,
            base=base_name,
            suggestion=format_suggestion(base_name, BUILT_IN_RECIPES),
        )
    base_settings = {} if source == "paper" else _read_settings(base_name)
    return _apply_overrides(base_settings, raw_settings, origin=str(path), base_directory=path.parent)


def _apply_overrides(
    settings: dict[str, Any], raw_overrides: Mapping[str, object], *, origin: str, base_directory: Path
) -> dict[str, Any]:
    """Parse `raw_overrides` and merge them into `settings`. Error messages name `origin` as their source."""
    overrides = {}
    for raw_name, raw_value in raw_overrides.items():
        name = raw_name.strip().lower().replace("-", "_").replace("labelled", "labeled")
        if name not in _SETTING_TYPES:
            raise InputError(
                "unknown-setting",
                "Unknown setting '{setting}' in {origin}. {suggestion}",
                setting=raw_name,
                origin=origin,
                suggestion=format_suggestion(name, _SETTING_TYPES),
            )
        try:
            overrides[name] = _parse_value(raw_value, _SETTING_TYPES[name])
        except ValueError as error:
            raise InputError(
                "invalid-setting",
                "Setting '{setting}' in {origin} cannot be '{value}'. {cause}",
                setting=name,
                origin=origin,
                value=raw_value,
                cause=error,
            ) from error
    for name in overrides.keys() & {weights.setting_name for weights in PRETRAINED_WEIGHTS}:
        overrides[name] = _resolve_weights_source(overrides[name], base_directory)
    if overrides.get("steps") is not None or overrides.get("minutes") is not None:
        settings = settings | {"steps": None, "minutes": None}  # a new budget also replaces one in the other unit
    return settings | overrides


def _resolve_weights_source(source: str, base_directory: Path) -> str:
    if source.lower() in BUILT_IN_WEIGHTS_SOURCES:
        return source.lower()
    return str((base_directory / Path(source.replace("\\", "/")).expanduser()).absolute())


def _parse_value(value: object, type_hint: Any) -> Any:
    """Convert `value` to `type_hint`, or raise a `ValueError` whose message is the remedy."""
    type_origin = get_origin(type_hint)
    type_arguments = get_args(type_hint)
    if type_origin in (UnionType, Union):
        is_unset = is_yaml_null(value) or str(value).lower() == "none"
        return None if is_unset else _parse_value(value, type_arguments[0])
    if type_origin is tuple:
        items = value if isinstance(value, list | tuple) else str(value).strip("[]() ").split(",")
        return tuple(_parse_value(item, type_arguments[0]) for item in items)
    text = str(value).strip()
    if type_origin is Literal:
        if text.lower() not in type_arguments:
            raise ValueError(format_suggestion(text, type_arguments))
        return text.lower()
    if type_hint is bool:
        if text.lower() not in (*_TRUE_STRINGS, *_FALSE_STRINGS):
            raise ValueError("Use true or false.")
        return text.lower() in _TRUE_STRINGS
    return text if type_hint is str else _parse_number(text, is_integer=type_hint is int)


def _parse_number(text: str, *, is_integer: bool) -> float:
    try:
        number = float(text)
    except ValueError:
        raise ValueError("Use a number, such as 200, 0.5 or 1e-3.") from None
    if is_integer and not number.is_integer():
        raise ValueError("Use an integer.")
    return int(number) if is_integer else number
