"""Selection of the device, the precision and the memory format."""

import copy
from dataclasses import dataclass
from typing import TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dcclnet_core.config.recipe import Precision
from dcclnet_core.errors import InputError
from dcclnet_core.networks.architecture import Architecture
from dcclnet_core.networks.factory import build_network
from dcclnet_core.schemas.error_hints import ErrorHint

_Module = TypeVar("_Module", bound=nn.Module)


@dataclass(frozen=True)
class Runtime:
    """Specifies the device, the autocast precision and the memory format that networks run with."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    memory_format: torch.memory_format = torch.channels_last
    fallback_reason: str = ""
    """Why an available GPU is not used, or an empty string."""

    def autocast(self) -> torch.autocast:
        """Return a context that enables mixed precision unless `dtype` is float32."""
        is_mixed_precision = self.dtype is not torch.float32
        return torch.autocast(self.device.type, self.dtype if is_mixed_precision else None, enabled=is_mixed_precision)

    def move_module_to_device(self, network: _Module) -> _Module:
        """Move `network` to the device and the memory format in place, and return it."""
        memory_format = self._get_memory_format(max(weight.ndim for weight in network.parameters()))
        return network.to(self.device, memory_format=memory_format)  # type: ignore[call-overload]

    def convert_memory_format(self, images: Tensor) -> Tensor:
        """Return `images`, which are [B, C, H, W] or [B, C, D, H, W], in the memory format of the networks."""
        return images.contiguous(memory_format=self._get_memory_format(images.ndim))

    def _get_memory_format(self, axis_count: int) -> torch.memory_format:
        is_channels_last_3d = axis_count == 5 and self.memory_format == torch.channels_last
        return torch.channels_last_3d if is_channels_last_3d else self.memory_format

    def copy_to_device(self, array: NDArray) -> Tensor:
        """Return `array` as a tensor on the device, without waiting for queued work. On a CPU, memory is shared."""
        tensor = torch.from_numpy(array)
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    @property
    def device_name(self) -> str:
        """The name of the GPU, or the number of CPU threads."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return "Apple GPU" if self.device.type == "mps" else f"{torch.get_num_threads()} threads"

    def __str__(self) -> str:
        precision = str(self.dtype).removeprefix("torch.")
        return f"Device: {self.device} ({self.device_name}), {precision}. {self.fallback_reason}".strip()


def select_runtime(device: str = "auto", precision: Precision = "auto") -> Runtime:
    """Select and test a device.

    Args:
        device: `cpu`, `cuda`, `cuda:N`, `mps`, or `auto` for the first working device among CUDA, MPS and the CPU.
        precision: The autocast type, or `auto` for the fastest one that the hardware supports.

    Returns:
        The runtime.

    Raises:
        InputError: `device` is unknown or unusable, or does not support `precision`.
    """
    if device.lower() == "auto":
        selected_device, fallback_reason = _select_best_device()
    else:
        selected_device, fallback_reason = _parse_device(device.lower()), ""
    dtype = _select_fastest_dtype(selected_device) if precision == "auto" else getattr(torch, precision)
    if selected_device.type == "mps" and dtype is torch.float16:
        raise InputError(
            "unsupported-precision",
            "Setting 'precision' is float16, which needs loss scaling that Apple's MPS lacks. Omit the setting.",
        )
    return Runtime(selected_device, dtype, _select_memory_format(selected_device), fallback_reason)


def _select_best_device() -> tuple[torch.device, str]:
    fallback_reason = ""
    names = []
    if torch.cuda.is_available():  # a build may have kernels for only some of the GPUs
        names += ["cuda", *(f"cuda:{index}" for index in range(1, torch.cuda.device_count()))]
    if torch.backends.mps.is_available():
        names.append("mps")
    for name in names:
        if not (error_text := find_device_error(torch.device(name))):
            return torch.device(name), ""
        fallback_reason = f"The {name} device is not used: {error_text}."
    return torch.device("cpu"), fallback_reason


def _parse_device(name: str) -> torch.device:
    device_type, _, index = name.partition(":")
    if device_type not in ("cpu", "cuda", "mps") or (name != device_type and not index.isdecimal()):
        raise InputError(
            "unknown-device", "Unknown device '{device}'. Use auto, cpu, cuda, cuda:1 or mps.", device=name
        )
    device = torch.device(device_type, int(index)) if index else torch.device(device_type)
    if device_type != "cpu" and (error_text := find_device_error(device)):
        raise InputError(
            "unusable-device",
            "Device '{device}' cannot be used: {reason}. {hint}",
            device=name,
            reason=error_text,
            hint=ErrorHint.SELECT_OTHER_DEVICE,
        )
    return device


def find_device_error(device: torch.device) -> str | None:
    """Return why `device` is unusable, or None if a small UNet's output and update on it match the CPU's."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = build_network(Architecture(1, 2, (8, 16), (0, 0)))
        images = torch.rand(2, 1, 16, 16)

    def run_probe(target: torch.device) -> list[Tensor]:
        network_copy = Runtime(target, memory_format=_select_memory_format(target)).move_module_to_device(
            copy.deepcopy(network)
        )
        rotation = torch.tensor([[0.0, -1, 0], [1, 0, 0]], device=target).expand(2, 2, 3)
        grid = nn.functional.affine_grid(rotation, list(images.shape), align_corners=False)
        logits = network_copy(nn.functional.grid_sample(images.to(target), grid, mode="nearest", align_corners=False))
        logits.square().sum().backward()
        weight = next(network_copy.parameters())
        initial_weight = weight.detach().clone()
        torch.optim.SGD([weight], lr=1, fused=True).step()
        return [logits.detach().cpu(), (weight.detach() - initial_weight).cpu()]

    try:
        pairs = list(zip(run_probe(device), run_probe(torch.device("cpu")), strict=True))
    except (RuntimeError, AssertionError) as error:  # torch asserts when it was built without CUDA
        return str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
    # The margin allows for TF32 convolutions; a broken kernel is wrong by far more.
    if all((actual - expected).norm() < 0.1 * expected.norm() for actual, expected in pairs):
        return None
    return "its results differ from the CPU's"


def _select_memory_format(device: torch.device) -> torch.memory_format:
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def _select_fastest_dtype(device: torch.device) -> torch.dtype:
    """Use reduced precision only with hardware support, because emulating it is many times slower."""
    if device.type == "cuda":
        major_version = torch.cuda.get_device_capability(device)[0]
        if major_version >= 8:
            return torch.bfloat16
        has_tensor_cores = major_version == 7 and "GTX" not in torch.cuda.get_device_name(device)
        return torch.float16 if has_tensor_cores else torch.float32
    if device.type == "cpu" and _cpu_has_bfloat16():
        return torch.bfloat16
    return torch.float32


def _cpu_has_bfloat16() -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.cpu._is_avx512_bf16_supported()  # older torch has no public way to ask
