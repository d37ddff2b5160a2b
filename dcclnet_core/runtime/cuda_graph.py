"""CUDA graph capture and replay, which replaces thousands of kernel launches per step with one."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

StepFunction = Callable[..., dict[str, Tensor]]
_WARMUP_CALL_COUNT = 3  # libraries load their kernels and optimizers allocate their state during these


class CUDAGraphRunner:
    """Runs a function eagerly for a few calls, then captures it and replays it on `device`.

    A replay repeats the same kernels on the same memory, so all values that change between calls must be input
    tensors. Random draws still differ, because each replay starts from the current state of the device's generator.
    """

    def __init__(self, device: torch.device) -> None:
        self.is_capturing = False
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._graph = torch.cuda.CUDAGraph()
        self._call_count = 0
        self._static_inputs: list[Tensor] = []
        self._static_outputs: dict[str, Tensor] = {}

    def run(self, step_function: StepFunction, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        """Run one step.

        Args:
            step_function: The same function at every call. It must not synchronize with the host.
            inputs: Its arguments, with the same shapes at every call.

        Returns:
            The outputs, which later calls do not overwrite.
        """
        self._call_count += 1
        with torch.cuda.device(self._device):
            if self._call_count <= _WARMUP_CALL_COUNT:
                return self._run_eagerly(step_function, inputs)
            if not self._static_outputs:
                self._capture(step_function, inputs)
            for static_input, tensor in zip(self._static_inputs, inputs, strict=True):
                static_input.copy_(tensor)
            self._graph.replay()
            return {name: output.clone() for name, output in self._static_outputs.items()}

    def _run_eagerly(self, step_function: StepFunction, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        """Warm up on the stream that will be captured, because cuBLAS allocates a workspace per stream."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            outputs = step_function(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return outputs

    def _capture(self, step_function: StepFunction, inputs: Sequence[Tensor]) -> None:
        """Record the kernels without executing them."""
        self._static_inputs = [tensor.clone() for tensor in inputs]
        self.is_capturing = True
        with torch.cuda.graph(self._graph, stream=self._stream):
            self._static_outputs = step_function(*self._static_inputs)
        self.is_capturing = False
