import pytest
import torch

from dcclnet_core.errors import InputError
from dcclnet_core.networks.unet import UNet
from dcclnet_core.runtime import device


@pytest.fixture
def mock_hardware(monkeypatch):
    def configure(cuda=None, mps=False, error_text=None):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cuda))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: cuda[0])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: cuda[1])
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
        monkeypatch.setattr(device, "find_device_error", lambda _: error_text)

    return configure


@pytest.mark.parametrize(
    ("gpu", "dtype"),
    [
        (("RTX 4060", (8, 9)), torch.bfloat16),
        (("RTX 2080 Ti", (7, 5)), torch.float16),
        (("GTX 1660", (7, 5)), torch.float32),
        (("GTX 1080", (6, 1)), torch.float32),
    ],
)
def test_cuda_is_preferred_with_its_fastest_precision(mock_hardware, gpu, dtype):
    mock_hardware(cuda=gpu, mps=True)
    runtime = device.select_runtime()
    assert (runtime.device.type, runtime.dtype) == ("cuda", dtype)
    assert gpu[0] in str(runtime)


def test_mps_is_used_only_if_it_matches_the_cpu(mock_hardware):
    mock_hardware(mps=True)
    assert device.select_runtime().device.type == "mps"
    mock_hardware(mps=True, error_text="its results differ from the CPU's")
    runtime = device.select_runtime()
    assert runtime.device.type == "cpu" and "mps device is not used: its results differ" in str(runtime)


@pytest.mark.parametrize(("has_bfloat16", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_cpu_uses_bfloat16_only_with_native_support(monkeypatch, has_bfloat16, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bfloat16}, raising=False)
    assert device.select_runtime("cpu").dtype == dtype


def test_device_probe_detects_wrong_results(monkeypatch):
    assert device.find_device_error(torch.device("cpu")) is None
    errors, forward = [0, 0.5], UNet.forward
    monkeypatch.setattr(UNet, "forward", lambda network, images: forward(network, images) + errors.pop())
    assert "differ" in device.find_device_error(torch.device("cpu"))


@pytest.mark.parametrize(("name", "message"), [("gpu", "Unknown device"), ("cuda:99", "cannot be used")])
def test_unavailable_device_is_rejected(name, message):
    with pytest.raises(InputError, match=message):
        device.select_runtime(name)


def test_second_gpu_is_used_if_the_first_has_no_kernels(mock_hardware, monkeypatch):
    mock_hardware(cuda=("RTX 5090", (12, 0)))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(
        device, "find_device_error", lambda gpu: None if gpu.index == 1 else "no kernel image is available"
    )
    assert str(device.select_runtime().device) == "cuda:1"
