"""One optimization step, and the networks and optimizers that it updates."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dcclnet_core.config.recipe import Recipe
from dcclnet_core.networks.dcclnet import DCCLNet
from dcclnet_core.networks.unet import UNet
from dcclnet_core.runtime.cuda_graph import CUDAGraphRunner
from dcclnet_core.runtime.device import Runtime
from dcclnet_core.runtime.seeding import RandomStream, seed_torch
from dcclnet_core.training.losses import compute_losses
from dcclnet_core.training.optim.muon import Muon
from dcclnet_core.training.optim.schedules import compute_schedule_values
from dcclnet_core.training.sampling.base import Batch
from dcclnet_core.training.teacher.base import Teacher
from dcclnet_core.training.teacher.ema_teacher import update_ema_weights

_MUON_LEARNING_RATE_FACTOR = 5


class TrainStep:
    """Runs the forward pass, backward pass, optimizer update and EMA updates of one batch.

    The update has fixed shapes and never synchronizes with the host, so that it can be captured in a CUDA graph.

    Args:
        recipe: Gives the optimizer and the schedules.
        networks: The networks to train, on the device of `runtime`.
        teacher: Provides the targets for the unlabeled patches.
        seed: The run's seed, from which each step's dropout and noise are derived.
        runtime: The device and the precision.
    """

    def __init__(self, recipe: Recipe, networks: DCCLNet, teacher: Teacher, seed: int, runtime: Runtime) -> None:
        self.recipe = recipe
        self.networks = networks
        self.teacher = teacher
        self.seed = seed
        self.runtime = runtime
        muon_weights = _list_dense_convolution_weights(networks) if recipe.optimizer == "muon" else []
        self.muon = Muon(muon_weights, recipe.momentum) if muon_weights else None
        excluded_weights = set(muon_weights)
        self.optimizer = _create_optimizer(
            recipe,
            [weight for weight in networks.parameters() if weight.requires_grad and weight not in excluded_weights],
        )
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.dtype is torch.float16)
        uses_cuda_graph = runtime.device.type == "cuda" and recipe.cuda_graphs
        self.graph_runner = CUDAGraphRunner(runtime.device) if uses_cuda_graph else None
        self._ema_tensors = [] if networks.ema_network is None else _list_float_tensors(networks.ema_network)
        self._student_tensors = _list_float_tensors(networks.unet)

    @property
    def inference_network(self) -> UNet:
        """The network that is validated and exported."""
        if self.recipe.average_weights and self.networks.ema_network is not None:
            return self.networks.ema_network
        return self.networks.unet

    def run(self, batch: Batch, step: int, progress: float) -> dict[str, Tensor]:
        """Update the networks on one batch, without waiting for the device.

        Args:
            batch: The patches. Their shapes must be the same at every step.
            step: The zero-based index of the step.
            progress: The completed fraction of the run, from 0 to 1.

        Returns:
            The detached losses of `compute_losses`, on the device.
        """
        seed_torch(self.runtime.device, self.seed, RandomStream.NETWORK_NOISE, step)
        schedule_values = np.array(compute_schedule_values(self.recipe, step, progress), np.float32)
        inputs = [self.runtime.copy_to_device(schedule_values), batch.images, batch.labels]
        if batch.annotated_classes is not None:
            inputs.append(batch.annotated_classes)
        return self.graph_runner.run(self._update, inputs) if self.graph_runner else self._update(*inputs)

    def _update(
        self, schedule_values: Tensor, images: Tensor, labels: Tensor, annotated_classes: Tensor | None = None
    ) -> dict[str, Tensor]:
        learning_rate, lambda_1, lambda_2, teacher_decay, ema_decay = schedule_values.unbind()
        labeled_count = len(labels)
        with self.runtime.autocast():
            # The teacher runs first, while no activations are held for the backward pass.
            teacher_logits = self.teacher.compute_targets(images[labeled_count:])
            logits = replace(self.networks(images, labeled_count), teacher=teacher_logits)
        losses = compute_losses(logits, labels, annotated_classes, lambda_1, lambda_2)
        self.scaler.scale(losses["total"]).backward()
        # AdamW requires `capturable` during a capture, and warns if it is set at any other time.
        is_capturing = self.graph_runner is not None and self.graph_runner.is_capturing
        self.optimizer.param_groups[0].update(lr=learning_rate, capturable=is_capturing)
        self.scaler.step(self.optimizer)
        if self.muon:
            self.muon.param_groups[0]["lr"] = _MUON_LEARNING_RATE_FACTOR * learning_rate
            self.scaler.step(self.muon)
        self.scaler.update()
        self.networks.zero_grad()
        if self._ema_tensors:
            update_ema_weights(self._ema_tensors, self._student_tensors, ema_decay)
        self.teacher.after_step(teacher_decay)
        return {name: loss.detach() for name, loss in losses.items()}

    def has_finite_weights(self) -> bool:
        """Return whether all parameters and buffers are finite. This synchronizes with the device."""
        return bool(torch.stack([tensor.isfinite().all() for tensor in self.networks.state_dict().values()]).all())

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the networks, the optimizers and the loss scaler."""
        state = {
            "networks": self.networks.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
        }
        if self.muon:
            state["muon"] = self.muon.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`, which may come from another device or precision."""
        self.networks.load_state_dict(state["networks"])
        self.optimizer.load_state_dict(state["optimizer"])
        if self.muon:
            self.muon.load_state_dict(state["muon"])
        if state["scaler"]:  # empty if the state was saved without loss scaling
            self.scaler.load_state_dict(state["scaler"])
        # Fused kernels ignore strides, so moments that were saved on another device need their weight's memory format.
        for weight, moments in self.optimizer.state.items():
            for name, moment in list(moments.items()):
                if moment.shape == weight.shape:
                    moments[name] = torch.empty_like(weight).copy_(moment)


def _list_dense_convolution_weights(networks: DCCLNet) -> list[Tensor]:
    """List the CNNs' convolution weights, except those of depthwise convolutions and output heads."""
    return [
        module.weight
        for network in (networks.unet, networks.aux)
        for name, module in network.named_modules()
        if isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d) and module.groups == 1 and not name.endswith("head")
    ]


def _list_float_tensors(network: UNet) -> list[Tensor]:
    """List the parameters and the batch norm statistics."""
    return [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]


def _create_optimizer(recipe: Recipe, weights: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
    """Create a fused optimizer, which lets the loss scaler skip a step without synchronizing with the host."""
    if recipe.optimizer != "sgd":
        betas = recipe.momentum, 0.999 if recipe.optimizer == "adamw" else 0.99
        return torch.optim.AdamW(weights, betas=betas, weight_decay=recipe.weight_decay, fused=True)
    optimizer = torch.optim.SGD(weights, momentum=recipe.momentum, weight_decay=recipe.weight_decay, fused=True)
    # Fused SGD would keep an uninitialized momentum buffer if the loss scaler skipped the first step.
    for weight in weights:
        optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return optimizer
