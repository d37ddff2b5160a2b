"""Read and write the dataset YAML, which lists cases, classes and dataset options."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar

import yaml

from dcclnet_core.config.yaml_loader import is_yaml_null, read_yaml
from dcclnet_core.data.discovery.directory_scan import discover_series, list_directory_contents
from dcclnet_core.errors import InputError, format_suggestion
from dcclnet_core.io.dicom import reader as dicom
from dcclnet_core.io.image_reader import list_hdf5_datasets
from dcclnet_core.messages import Message
from dcclnet_core.schemas import filenames
from dcclnet_core.schemas.cases import Case, Dataset, Role, infer_patient_id, validate_case_count
from dcclnet_core.schemas.dataset_options import CASE_OPTION_KEYS, OPTION_VALUES, LabelOptions, validate_dataset_options
from dcclnet_core.schemas.label_classes import LabelClass
from dcclnet_core.storage.file_index import DiscoveredFile
from dcclnet_core.utils.atomic_io import write_bytes_atomically
from dcclnet_core.utils.codec import encode

DATASET_FILE_NAME = "dataset.yaml"
_Choice = TypeVar("_Choice")
_FILE_KEYS = ("cases", "classes", "segments", "ignore_label", "value_names", *OPTION_VALUES)
_CASE_KEYS = (
    "image",
    "label",
    "patient",
    "role",
    "frame",
    *CASE_OPTION_KEYS,
    "segments",
    "ignore_label",
    "value_names",
)
_ROLES_BY_NAME = {role.value: role for role in Role} | {
    "labeled": Role.LABELED,
    "unlabeled": Role.UNLABELED,
    "val": Role.VALIDATION,
}


def is_dataset_file(path: Path) -> bool:
    """Return whether `path` may be a dataset YAML, and not another program's file of the same name.

    A file that cannot be parsed gives True, so that the caller reports its error.
    """
    try:
        content = read_yaml(path)
    except InputError:
        return path.is_file()
    if isinstance(content, dict):
        return any(filenames.normalize_name(key).startswith("case") for key in content)
    return isinstance(content, list)


def read_dataset_file(path: Path) -> Dataset:
    """Parse a dataset YAML.

    Args:
        path: The file. Relative paths in it are resolved against its directory.

    Returns:
        Its cases, classes and options. Frames are not expanded, and case names may repeat.

    Raises:
        InputError: The file cannot be read, has an unknown key or an invalid value, or lists too many cases.
    """
    content = read_yaml(path)
    location = Message("{path}", path=path)
    entries = _parse_mapping({"cases": content} if isinstance(content, list) else content, location, _FILE_KEYS)
    if not isinstance(entries.get("cases"), list):
        raise InputError(
            "dataset-file-no-cases",
            "{path} lists no cases. Under 'cases:', write one '- image: FILE' per scan.",
            path=path,
        )
    dataset_options = _parse_options(entries, location)
    default_options = LabelOptions().with_overrides(dataset_options)
    validate_case_count(len(entries["cases"]))
    cases = [
        _parse_case(entry, path.parent, default_options, Message("{path}, case {number}", path=path, number=number))
        for number, entry in enumerate(entries["cases"], 1)
    ]
    classes = _parse_classes(entries.get("classes", {}), _append_key(location, "classes"))
    return Dataset(
        _assign_case_names(cases),
        classes,
        dataset_options.get("missing_structures"),
        fourth_axis=dataset_options.get("fourth_axis"),
    )


def write_dataset_file(path: Path, dataset: Dataset, unresolved_errors: Sequence[str] = ()) -> None:
    """Write a dataset YAML atomically.

    Args:
        path: The output file. Paths below its directory are written as relative paths.
        dataset: The dataset. Label options that are equal for all cases are written once, at the top level.
        unresolved_errors: Messages to write as comments at the start of the file.
    """
    has_uniform_options = len({case.options for case in dataset.cases}) == 1

    def format_path(file_path: Path) -> str:
        if file_path.is_relative_to(path.parent):
            file_path = file_path.relative_to(path.parent)
        return file_path.as_posix()

    def encode_case(case: Case) -> dict[str, Any]:
        image_paths = [format_path(file_path) for file_path in case.source.file_paths]
        entry = {
            "image": image_paths if case.extra_modality_paths else image_paths[0],
            "frame": case.frame_number,
            "label": format_path(case.label_path) if case.label_path else None,
            "patient": case.patient,
            "role": case.role.value,
        }
        if not has_uniform_options:
            entry |= _encode_options(case.options)
        return _omit_empty_values(entry)

    content: dict[str, Any] = {
        "classes": {label_class.value: label_class.display_name for label_class in dataset.classes},
        "missing_structures": dataset.missing_structures,
        "fourth_axis": "sequences" if any(case.has_stacked_modalities for case in dataset.cases) else None,
    }
    if has_uniform_options:
        content |= _encode_options(dataset.cases[0].options)
    content["cases"] = [encode_case(case) for case in dataset.cases]
    comments = "".join(f"# {''.join(filter(str.isprintable, message))}\n" for message in unresolved_errors)
    text = comments + yaml.safe_dump(_omit_empty_values(content), sort_keys=False, allow_unicode=True)
    write_bytes_atomically(path, text.encode())


def _encode_options(options: LabelOptions) -> dict[str, Any]:
    return encode(options) | {"segments": dict(options.segments), "value_names": dict(options.value_names)}


def _omit_empty_values(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if value}


def _append_key(location: Message, key: str) -> Message:
    """Extend `location`, the position in the file that error messages name, by `key`."""
    return Message("{location}, {key}", location=location, key=key)


def _parse_options(entries: Mapping[str, Any], location: Message) -> dict[str, Any]:
    """Return the validated dataset options among the `entries` of the file or of one case."""
    renames = _parse_name_mapping(
        entries.get("segments", {}),
        _append_key(location, "segments"),
        "Write 'Tumour: Tumor' or 'scratch: ignore' in each line.",
        allow_blank=True,
    )
    validate_dataset_options({"segments": renames})
    options: dict[str, Any] = {
        key: _parse_choice(entries[key], {choice: choice for choice in choices}, _append_key(location, key))
        for key, choices in OPTION_VALUES.items()
        if key in entries
    }
    options["segments"] = renames
    if "ignore_label" in entries:
        options["ignore_label"] = _parse_label_value(entries["ignore_label"], _append_key(location, "ignore_label"))
    names_location = _append_key(location, "value_names")
    names = _parse_name_mapping(entries.get("value_names", {}), names_location, "Write one per line, as in '1: liver'.")
    options["value_names"] = tuple(
        (_parse_label_value(value, names_location), name.strip()) for value, name in names.items()
    )
    return options


def _parse_name_mapping(
    content: object, location: Message, remedy: str, *, allow_blank: bool = False
) -> dict[str, str]:
    """Return `content` if it is a mapping whose values are scalars, and otherwise raise `InputError`."""
    if not isinstance(content, dict):
        raise _create_entry_error(str(content), location, remedy)
    for key, name in content.items():
        if not isinstance(name, str) or not (allow_blank or name.strip()):
            raise _create_entry_error(f"{key}: {name}", location, remedy)
    return content


def _create_entry_error(entry: str, location: Message, remedy: str) -> InputError:
    return InputError(
        "dataset-file-invalid-entry",
        "{location}: '{entry}' is invalid. {remedy}",
        location=location,
        entry=entry,
        remedy=remedy,
    )


def _is_integer(text: str) -> bool:
    return text.strip().removeprefix("-").isdecimal()


def _parse_label_value(raw_value: object, location: Message) -> int:
    text = str(raw_value).strip()
    if not _is_integer(text) or int(text) == 0:
        raise InputError(
            "dataset-file-invalid-label-value",
            "{location} cannot be '{value}'. Specify an integer other than 0, which is background.",
            location=location,
            value=str(raw_value),
        )
    return int(text)


def _parse_mapping(content: object, location: Message, valid_keys: Collection[str]) -> dict[str, Any]:
    """Return the non-null entries of `content`, with lowercase keys."""
    if not isinstance(content, dict):
        raise InputError(
            "dataset-file-not-mapping",
            "{location} must be made of 'key: value' lines, with the keys {valid_keys}.",
            location=location,
            valid_keys=", ".join(valid_keys),
        )
    entries = {key.strip().lower(): value for key, value in content.items()}
    for key in entries:
        if key not in valid_keys:
            raise InputError(
                "dataset-file-unknown-key",
                "{location} has the unknown key '{key}'. {suggestion}",
                location=location,
                key=key,
                suggestion=format_suggestion(key, valid_keys),
            )
    return {key: value for key, value in entries.items() if not is_yaml_null(value)}


def _parse_choice(raw_value: object, choices: Mapping[str, _Choice], location: Message) -> _Choice:
    text = str(raw_value).strip().lower()
    if text not in choices:
        raise InputError(
            "dataset-file-invalid-choice",
            "{location} cannot be '{value}'. {suggestion}",
            location=location,
            value=str(raw_value),
            suggestion=format_suggestion(text, choices),
        )
    return choices[text]


def _parse_case(entry: object, base_directory: Path, default_options: LabelOptions, location: Message) -> Case:
    """Parse one item of `cases`. `_assign_case_names` fills in its name and any missing patient."""
    entries = _parse_mapping({"image": entry} if isinstance(entry, str) else entry, location, _CASE_KEYS)
    images = entries["image"] if isinstance(entries.get("image"), list) else [entries.get("image")]
    scalar_values = [value for key, value in entries.items() if key not in ("image", "segments", "value_names")]
    if not (images and all(isinstance(value, str) for value in (*images, *scalar_values))):
        raise InputError(
            "dataset-file-invalid-case",
            "{location} needs an 'image' or a list of them, and a single value for each other key.",
            location=location,
        )
    frame_number = _parse_frame_number(entries["frame"], location) if "frame" in entries else None
    image_path, *extra_modality_paths = (
        _resolve_scan_path(_parse_path(str(image), base_directory), location) for image in images
    )
    label_path = _parse_path(entries["label"], base_directory) if "label" in entries else None
    role = _parse_choice(entries["role"], _ROLES_BY_NAME, _append_key(location, "role")) if "role" in entries else None
    if role in (Role.UNLABELED, Role.IGNORED):
        label_path = None
    elif label_path is None and "label" in list_hdf5_datasets(image_path):
        label_path = image_path
    if role is None:
        role = Role.LABELED if label_path else Role.UNLABELED
    return Case(
        name="",
        image_path=image_path,
        label_path=label_path,
        patient=entries.get("patient", "").strip(),
        role=role,
        frame_number=frame_number,
        extra_modality_paths=tuple(extra_modality_paths),
        options=default_options.with_overrides(_parse_options(entries, location)),
    )


def _parse_frame_number(raw_value: str, location: Message) -> int:
    text = raw_value.strip()
    if not text.isdecimal() or int(text) == 0:
        raise InputError(
            "dataset-file-invalid-frame",
            "{location}, frame cannot be '{value}'. Frames count from 1.",
            location=location,
            value=text,
        )
    return int(text)


def _resolve_scan_path(path: Path, location: Message) -> Path:
    """Return `path` or, if it is a directory, a file of the only DICOM series in it."""
    if not path.is_dir():
        return path
    series_paths = [file.path for file in list_directory_contents(path).files if dicom.is_dicom(file.path)]
    if len(series_paths) != 1:
        raise InputError(
            "dataset-file-not-one-series",
            "{location}: {path} contains {series_count} DICOM series. Specify a scan, or any one file of a series.",
            location=location,
            path=path,
            series_count=len(series_paths),
        )
    return series_paths[0]


def _assign_case_names(cases: Sequence[Case]) -> tuple[Case, ...]:
    """Name each case by its path below the common ancestor directory, as discovery in that directory would."""
    files = [_discover_scan(case.image_path) for case in cases]
    parts_by_depth = zip(*(file.logical_path.parent.parts for file in files), strict=False)
    common_parts = [parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, parts_by_depth)]
    names = [replace(file, root=Path(*(common_parts or [file.path.anchor]))).name for file in files]
    return tuple(
        replace(
            case,
            name=filenames.append_frame_suffix(name, case.frame_number),
            patient=case.patient or infer_patient_id(name, file.patient),
        )
        for case, file, name in zip(cases, files, names, strict=True)
    )


def _discover_scan(image_path: Path) -> DiscoveredFile:
    with suppress(InputError):  # the error is reported when the scan is read
        if image_path.is_file() and dicom.is_dicom(image_path):
            return discover_series(image_path, Path(image_path.anchor))
    return DiscoveredFile(image_path, image_path.parent)


def _parse_path(text: str, base_directory: Path) -> Path:
    return base_directory / Path(text.strip().replace("\\", "/")).expanduser()


def _parse_classes(entries: object, location: Message) -> tuple[LabelClass, ...]:
    """Parse entries of the form `1: liver` or `liver: 1`. An entry with the background value 0 is skipped."""
    remedy = "Assign each class a unique integer and a unique name, one per line, as in '1: liver'."
    classes_by_value: dict[int, LabelClass] = {}
    normalized_names = set()
    for key, entry in _parse_name_mapping(entries, location, remedy).items():
        value, name = (key, entry) if _is_integer(key) else (entry, key)
        if not _is_integer(value) or not name.strip():
            raise _create_entry_error(f"{key}: {entry}", location, remedy)
        if int(value) == 0:
            continue
        label_class = LabelClass(int(value), name.strip())
        normalized_name = filenames.normalize_name(label_class.display_name)
        if label_class.value in classes_by_value or normalized_name in normalized_names:
            raise InputError(
                "dataset-file-duplicate-class",
                "{location}: '{key}: {entry}' repeats a name or a value. {remedy}",
                location=location,
                key=key,
                entry=entry,
                remedy=remedy,
            )
        classes_by_value[label_class.value] = label_class
        normalized_names.add(normalized_name)
    return tuple(classes_by_value.values())
