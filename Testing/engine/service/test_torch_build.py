import pytest

from dcclnet_core.service.torch_build import GpuInfo, diagnose_unused_gpu, query_gpus, select_backend

from harness.nvidia_smi import write_nvidia_smi


@pytest.mark.parametrize(
    ("driver_version", "capabilities", "expected"),
    [
        ("581.15", {"GTX 970": "5.2"}, "cu126"),
        ("580.65.06", {"GTX 1080": "6.1"}, "cu126"),
        ("580.65.06", {"V100": "7.0"}, "cu126"),
        ("580.65.06", {"GTX 1660": "7.5"}, "cu130"),
        ("550.54.14", {"RTX 4090": "8.9"}, "cu126"),
        ("515.43.04", {"RTX 3060": "8.6"}, "cu118"),
        ("572.16", {"RTX 5090": "12.0"}, "cu128"),
        ("591.44", {"RTX 5090": "12.0"}, "cu130"),
        ("581.15", {"GTX 1080": "6.1", "RTX 3090": "8.6"}, "cu126"),
        ("581.15", {"GTX 1080": "6.1", "RTX 5090": "12.0"}, "cu130"),
        ("470.82.01", {"GTX 1080": None}, "cu118"),
        ("581.15", {"GTX 1080": "[N/A]"}, "cu126"),
        ("440.33", {"GTX 1080": None}, "cpu"),
        ("700.10", {"Future": "14.0"}, None),
        ("[N/A]", {"GTX 1080": "6.1"}, None),
    ],
)
def test_select_backend_depends_on_capability_and_driver(tmp_path, monkeypatch, driver_version, capabilities, expected):
    write_nvidia_smi(tmp_path, driver_version, capabilities)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert select_backend(query_gpus()) == expected


def test_missing_or_failing_nvidia_smi_keeps_the_default_backend(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert select_backend(query_gpus()) is None
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA-SMI has failed; exit 9")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert query_gpus() == []


@pytest.mark.parametrize(
    ("capability", "driver_version", "cuda_version", "expected"),
    [
        ((6, 1), (581, 15), (13, 0), "wrong-build"),
        ((6, 1), (560, 94), (12, 8), "wrong-build"),
        ((12, 0), (581, 15), (12, 6), "wrong-build"),
        ((8, 6), (560, 94), (13, 2), "wrong-build"),
        ((8, 6), (581, 15), (), "wrong-build"),
        ((6, 1), (581, 15), (12, 6), "failed-test"),
        ((6, 1), (440, 33), (12, 6), "old-driver"),
        ((3, 5), (470, 82), (12, 6), "unsupported-card"),
    ],
)
def test_diagnose_unused_gpu_returns_the_cause(capability, driver_version, cuda_version, expected):
    gpus = [GpuInfo("GPU", driver_version, capability)]
    assert diagnose_unused_gpu(gpus, cuda_version, has_probe_failed=True) == expected
