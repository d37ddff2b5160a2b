"""A CPU emulation of CUDA graphs: capture leaves tensors unchanged, and replay reruns the calls on the same memory."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# These operators synchronize with the device, or copy to it from the host.
_UNCAPTURABLE_OPERATORS = {"_local_scalar_dense", "nonzero", "equal", "lift_fresh"}


def _list_tensors(*items):
    return [leaf for leaf in tree_leaves(items) if isinstance(leaf, torch.Tensor)]


class FakeCUDAGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.recorded_calls = []
        self.initial_storages = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert function.overloadpacket.__name__ not in _UNCAPTURABLE_OPERATORS, f"{function} cannot be captured"
        if function.namespace != "aten" or function.is_view or torch.Tag.inplace_view in function.tags:
            return function(*args, **kwargs)  # These operators launch no kernel.
        for storage in (tensor.untyped_storage() for tensor in _list_tensors(args, kwargs)):
            if storage.data_ptr() not in self.initial_storages:
                self.initial_storages[storage.data_ptr()] = storage, storage.clone()
        outputs = function(*args, **kwargs)
        # Record detached aliases, because a tensor may later be reshaped in place.
        self.recorded_calls.append((function, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs, outputs))))
        return outputs

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, outputs in self.recorded_calls:
            for captured_output, replayed_output in zip(
                _list_tensors(outputs), _list_tensors(function(*args, **kwargs)), strict=True
            ):
                if captured_output.data_ptr() != replayed_output.data_ptr():
                    captured_output.copy_(replayed_output)


@contextmanager
def _capture_graph(graph, stream):
    with torch.random.fork_rng(devices=[]), graph:
        yield
    for storage, content in graph.initial_storages.values():
        storage.copy_(content)


def patch_cuda_graphs(monkeypatch):
    stream = SimpleNamespace(wait_stream=lambda awaited_stream: None)
    for name, value in {
        "CUDAGraph": FakeCUDAGraph,
        "graph": _capture_graph,
        "Stream": lambda device: stream,
        "current_stream": lambda: stream,
        "stream": nullcontext,
        "device": nullcontext,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
