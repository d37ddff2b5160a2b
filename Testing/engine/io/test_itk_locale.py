"""Non-ASCII paths. The effect of the locale on the Windows C runtime can only be tested on Windows."""

import locale
import sys
from unittest.mock import Mock

import numpy as np
import pytest

from dcclnet_core.io.image_reader import read_volume
from dcclnet_core.io.itk_locale import enable_utf8_paths
from dcclnet_core.io.label_writer import write_labels
from dcclnet_core.schemas.label_classes import LabelClass

from support import create_box_labels, create_noise, run_python, save_image

WINDOWS_IMPORT_SCRIPT = """
import importlib, locale, sys, types
from dcclnet_core.io import itk_locale
itk_locale.sys = types.SimpleNamespace(platform="win32")
calls = []
set_locale = locale.setlocale
def record_call(category, *arguments):
    calls.append((category, *arguments))
    return set_locale(category)
locale.setlocale = record_call
importlib.import_module("dcclnet_core.io.image_reader")
assert (locale.LC_CTYPE, ".UTF-8") in calls, calls
"""


@pytest.mark.parametrize(("platform", "expected"), [("win32", [(locale.LC_CTYPE, ".UTF-8")]), ("linux", [])])
@pytest.mark.parametrize("error", [None, locale.Error])
def test_enable_utf8_paths_sets_only_lc_ctype_and_only_on_windows(monkeypatch, platform, expected, error):
    set_locale = Mock(side_effect=error)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        patch.setattr(locale, "setlocale", set_locale)
        enable_utf8_paths()
    assert [call.args for call in set_locale.call_args_list] == expected


def test_image_reader_import_sets_locale():
    status, output = run_python("-c", WINDOWS_IMPORT_SCRIPT)
    assert status == 0, output


@pytest.mark.parametrize("extension", [".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd"])
def test_non_ascii_paths_are_read_and_written(tmp_path, extension):
    scan_path = save_image(create_noise(0), tmp_path / "Zoë 山田" / f"é{extension}")
    result_path = scan_path.with_name(f"結果{extension}")
    scan = read_volume(scan_path, "image")
    write_labels(result_path, create_box_labels(), [LabelClass(1), LabelClass(2)], scan.grid, scan_path)
    assert np.array_equal(scan.voxels, create_noise(0))
    assert np.array_equal(read_volume(result_path, "label").voxels, create_box_labels())
