"""Input that exceeds a size limit is rejected quickly and in bounded memory."""

import sys

import nibabel
import numpy as np
import pytest

from support import run_python

RESOURCE_LIMITED_CHECK_SCRIPT = """
import resource, sys
from dcclnet_core import api, check
api.check  # Trigger the lazy import before measuring the address space.
with open("/proc/self/statm") as usage:
    max_address_space_bytes = int(usage.read().split()[0]) * resource.getpagesize() + 2**30
resource.setrlimit(resource.RLIMIT_AS, (max_address_space_bytes, max_address_space_bytes))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
status = check.main(sys.argv[1:])
assert "torch" not in sys.modules
sys.exit(status)
"""
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the address space limit requires Linux")


def test_check_rejects_too_many_voxels_frames_or_classes(tmp_path):
    (tmp_path / "a.nrrd").write_text("NRRD0004\ntype: uchar\ndimension: 3\nsizes: 9000 9000 9000\nencoding: raw\n\n")
    (tmp_path / "b.mha").write_text(
        "NDims = 3\nDimSize = 9000 9000 9000\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    )
    header = nibabel.Nifti1Header()
    header.set_data_shape((512, 512, 512, 30_000))
    header.set_data_offset(352)
    (tmp_path / "c.nii").write_bytes(header.binaryblock + bytes(100))
    values = np.arange(300, dtype=np.int16).repeat(8).reshape(10, 10, 24).T
    for name in ("d.nii", "d_gt.nii"):
        nibabel.Nifti1Image(values, np.eye(4)).to_filename(tmp_path / name)
    status, output = run_python("-c", RESOURCE_LIMITED_CHECK_SCRIPT, tmp_path)
    assert status == 2 and output.count("over the limit of 2,000,000,000") == 3 and "at most 254 classes" in output


def test_check_rejects_too_many_cases(tmp_path):
    for name in "ab":
        nibabel.Nifti1Image(np.zeros((2, 2, 2, 30_000), np.uint8), np.eye(4)).to_filename(tmp_path / f"{name}.nii")
    status, output = run_python("-c", RESOURCE_LIMITED_CHECK_SCRIPT, tmp_path)
    assert status == 2 and "60,000 scans, over the limit of 50,000" in output
