"""Read class names from the Caret label table in a NIfTI extension, as TotalSegmentator's `--ml` option writes it."""

import re
from contextlib import suppress
from pathlib import Path
from typing import cast
from xml.etree import ElementTree

import nibabel

from dcclnet_core.errors import InputError
from dcclnet_core.schemas import filenames

# Connectome Workbench also adds this extension to scans, with an entry only for the background.
_CLASS_ENTRY_PATTERN = re.compile(rb"<Label\s[^<>]*Key=.[1-9]")


def read_label_table(path: Path) -> dict[int, str]:
    """Read the class names in a file's label table.

    Args:
        path: A label file in any format.

    Returns:
        The name of each nonzero label value. It is empty unless the file is NIfTI and has a table.

    Raises:
        InputError: The table is malformed.
    """
    if not (tables := _read_tables(path)):
        return {}
    try:
        # TotalSegmentator appends its table to the extensions that it copies from its input.
        labels = ElementTree.fromstring(tables[-1].strip(b"\0 \n")).iterfind(".//LabelTable/Label")
        names = {int(label.attrib["Key"]): (label.text or "").strip() for label in labels}
    except (ElementTree.ParseError, KeyError, ValueError) as error:
        raise InputError(
            "invalid-label-table",
            "{path} has a damaged table of class names in its header. Export it again.",
            path=path,
        ) from error
    return {value: name for value, name in names.items() if value and name}


def has_label_table(path: Path) -> bool:
    """Return whether `path` is a NIfTI file whose label table lists a class besides the background."""
    return bool(_read_tables(path))


def _read_tables(path: Path) -> list[bytes]:
    if filenames.get_file_format(path) == filenames.NIFTI:
        with suppress(Exception):  # A corrupt file can raise any exception, which reading its voxels reports.
            extensions = cast(nibabel.Nifti1Image, nibabel.load(path, mmap=False)).header.extensions
            contents = [extension.get_content() for extension in extensions]
            documents = [
                content for content in contents if isinstance(content, bytes) and b"<CaretExtension" in content
            ]
            return list(filter(_CLASS_ENTRY_PATTERN.search, documents))
    return []
