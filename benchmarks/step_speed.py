"""Time the paper recipe's step on the engine's fast path and in eager float32, alternating between them."""

import time
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing import get_context
from statistics import median
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.public_data import describe_platform
from dcclnet_core.config.loader import load_recipe
from dcclnet_core.networks.dropout import Dropout
from dcclnet_core.networks.swin_unet import pixel_shuffle_tokens
from dcclnet_core.planning.training_setup import resolve_training_setup
from dcclnet_core.runtime.device import Runtime, select_runtime
from dcclnet_core.runtime.process_settings import enable_determinism, enable_memory_reuse
from dcclnet_core.training.batch_size_finder import create_random_batch, create_trial_step
from dcclnet_core.training.sampling.base import Batch
from dcclnet_core.training.train_step import TrainStep

RECIPE = load_recipe("paper")
SETUP = resolve_training_setup(RECIPE, channel_count=1, class_count=4)
_BASELINE, _FAST, _GRAPHS = "Plain eager float32", "Fast path", "Fast path with CUDA graphs"


def create_step_and_batch(runtime: Runtime, *, use_graphs: bool = False) -> tuple[TrainStep, Batch]:
    """Create the paper's training step and a random batch on `runtime`, with CUDA graphs if `use_graphs` is true."""
    train_step = create_trial_step(replace(RECIPE, cuda_graphs=use_graphs), SETUP, runtime)
    return train_step, create_random_batch(SETUP, runtime)


def disable_optimizations(train_step: TrainStep) -> None:
    """Replace the dropout, frozen biases, fused optimizer, attention and Swin head of `train_step` by standard ones."""
    networks, vit = train_step.networks, train_step.networks.vit
    for name, module in list(networks.named_modules()):
        if isinstance(module, Dropout):
            networks.set_submodule(name, nn.Dropout(module.rate))
    assert vit is not None
    vit.set_fused_attention(False)
    head = vit.head
    head.forward = lambda tokens: head.classifier(head.norm(pixel_shuffle_tokens(head.expand(tokens), 4)))  # type: ignore[method-assign]
    trainable_weights = [
        weight.requires_grad_() for name, weight in networks.named_parameters() if "teacher" not in name
    ]
    train_step.optimizer = _BaselineSGD(trainable_weights, momentum=RECIPE.momentum, weight_decay=RECIPE.weight_decay)


class _BaselineSGD(torch.optim.SGD):
    def step(self, closure: Any = None) -> Any:
        """Step with a float learning rate. The unfused optimizer would synchronize with the device for a tensor."""
        self.param_groups[0]["lr"] = RECIPE.learning_rate
        return super().step()


def time_steps(device: str, variant: str) -> tuple[list[float], int]:
    """Return two measurements of the seconds per step of `variant` on `device`, and the peak GPU memory in bytes."""
    runtime = select_runtime(device)
    step_count = 1 if runtime.device.type == "cpu" else 20
    with ExitStack() as contexts:
        if variant == _BASELINE:
            train_step, batch = create_step_and_batch(Runtime(runtime.device, torch.float32, torch.contiguous_format))
            disable_optimizations(train_step)
        else:
            contexts.enter_context(enable_determinism(runtime.device, torch.get_num_threads()))
            contexts.enter_context(enable_memory_reuse(runtime.device))
            train_step, batch = create_step_and_batch(runtime, use_graphs=variant == _GRAPHS)
        seconds = []
        for _ in range(3):
            start_seconds = time.perf_counter()
            losses = [train_step.run(batch, step, 0.5)["total"] for step in range(step_count)]
            losses[-1].item()  # wait for the device
            seconds.append((time.perf_counter() - start_seconds) / step_count)
    peak_bytes = torch.cuda.max_memory_reserved(runtime.device) if runtime.device.type == "cuda" else 0
    return seconds[1:], peak_bytes  # the first is the warm-up


def describe_cpu_cost() -> str:
    """Report the step's peak memory and FLOP count, and its minimum duration at this CPU's peak throughput."""
    runtime = select_runtime("cpu")
    train_step, batch = create_step_and_batch(runtime)
    with FlopCounterMode(display=False) as counter:
        train_step.run(batch, 0, 0.5)
    persistent_bytes = sum(
        3 * weight.nbytes if weight.requires_grad else weight.nbytes for weight in train_step.networks.parameters()
    )
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        train_step.run(batch, 1, 0.5)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak_bytes = int(torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max())

    matrix = torch.rand(2048, 2048, dtype=runtime.dtype)
    min_seconds = float("inf")
    for _ in range(20):
        start_seconds = time.perf_counter()
        matrix.mm(matrix)
        min_seconds = min(min_seconds, time.perf_counter() - start_seconds)
    flops_per_second = 2 * 2048**3 / min_seconds
    flops = counter.get_total_flops()
    min_step_seconds = flops / flops_per_second
    return (
        f"== Peak tensor memory: {(persistent_bytes + peak_bytes) / 1e9:.1f} GB\n"
        f"== Arithmetic: {flops / 1e9:.0f} GFLOP, "
        f"or {min_step_seconds:.2f} s at this CPU's {flops_per_second / 1e9:.0f} GFLOP/s"
    )


def main() -> None:
    """Run the benchmark and print its results."""
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--graphs", action="store_true", help="also time CUDA graphs")
    options, _ = parser.parse_known_args()  # the table runners also pass directory options, which are unused here
    runtime = select_runtime(options.device)
    print(f"== {describe_platform()}. {runtime}", flush=True)

    variants = [_BASELINE, _FAST, _GRAPHS] if options.graphs else [_BASELINE, _FAST]
    seconds: dict[str, list[float]] = {name: [] for name in variants}
    peak_bytes_by_variant = {}
    # Each measurement gets a new process, so that no variant inherits another's heap.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in variants * options.rounds:
            times, peak_bytes_by_variant[name] = pool.submit(time_steps, options.device, name).result()
            seconds[name] += times
        for name, times in seconds.items():
            ratio = median(seconds[_BASELINE]) / median(times)
            memory = f", {peak_bytes_by_variant[name] / 1e9:.1f} GB" if peak_bytes_by_variant[name] else ""
            print(f"== {name}: {median(times):.4f} s ({min(times):.4f} to {max(times):.4f}), ratio {ratio:.2f}{memory}")
        if runtime.device.type == "cpu":
            print(pool.submit(describe_cpu_cost).result())


if __name__ == "__main__":
    main()
