"""Select the CUDA build of PyTorch that has kernels for this computer's GPUs and that its driver can load.

The PyTorch extension's installer checks only the driver, so it installs a build without kernels for a GTX 900 or 1000
GPU. The compute capabilities here are those of PYTORCH_RELEASES_CODE_CC in torch/cuda/__init__.py and of PyTorch's
RELEASE.md. The driver versions are NVIDIA's minimums for minor version compatibility.
"""

import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

Version = tuple[int, ...]

MIN_CAPABILITY = (5, 0)
_MAX_CAPABILITY = (12, 9)
# In order of preference. CUDA 12.6 precedes 12.8 because it has later releases of PyTorch.
_CUDA_VERSIONS = ((13, 0), (12, 6), (12, 8), (11, 8))
_MIN_DRIVER_VERSIONS = (
    {11: (452, 39), 12: (528, 33), 13: (580,)}
    if sys.platform == "win32"
    else {11: (450, 80), 12: (525, 60), 13: (580,)}
)
_QUERY_TIMEOUT_SECONDS = 30


class GpuInfo(NamedTuple):
    """One NVIDIA GPU as nvidia-smi reports it. An unknown driver version is the empty tuple."""

    name: str
    driver_version: Version
    compute_capability: Version


def query_gpus() -> list[GpuInfo]:
    """List the NVIDIA GPUs, highest capability first. nvidia-smi is used, because a wrong torch build detects none."""
    if not (names := _query_field("name")):
        return []
    rows = zip_longest(names, _query_field("driver_version"), _query_field("compute_cap"), fillvalue="")
    # An nvidia-smi without compute_cap predates every GPU that the builds for MIN_CAPABILITY lack kernels for.
    gpus = [
        GpuInfo(name, parse_version(driver), parse_version(capability) or MIN_CAPABILITY)
        for name, driver, capability in rows
    ]
    return sorted(gpus, key=lambda gpu: gpu.compute_capability, reverse=True)


def _query_field(field: str) -> list[str]:
    """Return one value per GPU, or none on failure. One unknown field would fail a combined query."""
    if not (program := shutil.which("nvidia-smi")):
        return []
    command = [program, f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        output = subprocess.run(command, capture_output=True, check=True, timeout=_QUERY_TIMEOUT_SECONDS).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return output.decode(errors="replace").strip().splitlines()


def parse_version(text: str) -> Version:
    """Parse a driver version, a CUDA version or a compute capability.

    This does not use `packaging`, because the build is selected in a Python that may have neither it nor pip.

    Args:
        text: Numbers separated by dots.

    Returns:
        The numbers, or the empty tuple for any other text, such as nvidia-smi's `[N/A]`.
    """
    return tuple(map(int, text.split("."))) if re.fullmatch(r"\d+(\.\d+)+", text.strip()) else ()


def supports_gpu(cuda_version: Version, gpu: GpuInfo) -> bool:
    """Return whether the PyTorch build for `cuda_version`, which is empty for the CPU build, runs on `gpu`."""
    if not cuda_version:
        return False
    if cuda_version >= (12, 8):
        has_kernels = (7, 5) <= gpu.compute_capability <= _MAX_CAPABILITY
    else:
        has_kernels = MIN_CAPABILITY <= gpu.compute_capability <= (9, 0)
    min_driver_version = _MIN_DRIVER_VERSIONS.get(cuda_version[0], max(_MIN_DRIVER_VERSIONS.values()))
    return has_kernels and gpu.driver_version >= min_driver_version


def select_backend(gpus: Sequence[GpuInfo]) -> str | None:
    """Select the build that supports the first GPU and, in order of priority, the others.

    Args:
        gpus: The result of `query_gpus`.

    Returns:
        A build name such as `cu126`, or `cpu` if no build supports any of the GPUs. None leaves the choice to the
        installer: there is no GPU, the driver version is unknown, or the GPU is newer than the known builds.
    """
    if not gpus or not gpus[0].driver_version or gpus[0].compute_capability > _MAX_CAPABILITY:
        return None
    version = max(_CUDA_VERSIONS, key=lambda version: [supports_gpu(version, gpu) for gpu in gpus])
    return f"cu{version[0]}{version[1]}" if any(supports_gpu(version, gpu) for gpu in gpus) else "cpu"


def diagnose_unused_gpu(gpus: Sequence[GpuInfo], cuda_version: Version, *, has_probe_failed: bool) -> str:
    """Determine why the installed PyTorch build uses no GPU.

    Args:
        gpus: The result of `query_gpus`.
        cuda_version: The CUDA version of the installed build, which is empty for the CPU build.
        has_probe_failed: Whether torch detected a GPU that then failed the test computation.

    Returns:
        `unsupported-card`, `old-driver`, `wrong-build`, `failed-test` or `torch-without-cuda`.
    """
    backend = select_backend(gpus)
    if backend == "cpu":
        return "unsupported-card" if gpus[0].compute_capability < MIN_CAPABILITY else "old-driver"
    if backend and not supports_gpu(cuda_version, gpus[0]):
        return "wrong-build"
    if has_probe_failed:
        return "failed-test"
    return "old-driver" if cuda_version else "torch-without-cuda"
