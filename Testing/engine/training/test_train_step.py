import copy
from dataclasses import replace
from itertools import product

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dcclnet_core.config.loader import load_recipe
from dcclnet_core.networks.perturbations import add_input_noise
from dcclnet_core.planning.training_setup import resolve_training_setup
from dcclnet_core.runtime.device import Runtime
from dcclnet_core.runtime.seeding import RandomStream, seed_torch
from dcclnet_core.training.batch_size_finder import create_trial_step
from dcclnet_core.training.losses import compute_losses
from dcclnet_core.training.optim.schedules import compute_schedule_values
from dcclnet_core.training.sampling.base import Batch
from dcclnet_core.transforms.spatial import apply_affine_transforms

from support import DEVICES, TINY_SETTINGS

CPU = torch.device("cpu")


def create_step_and_batch(runtime=None, **settings):
    runtime = runtime or Runtime(CPU)
    recipe = load_recipe("paper", TINY_SETTINGS | {"labeled_batch": 1, "unlabeled_batch": 1} | settings)
    generator = torch.Generator().manual_seed(0)
    setup = resolve_training_setup(recipe, 1, 3)
    images = torch.rand(setup.batch_size, 1, 32, 32, generator=generator).to(runtime.device)
    labels = (3 * images[: recipe.labeled_batch, 0]).long()
    batch = Batch(images, labels, torch.ones(len(labels), 3, dtype=torch.bool, device=runtime.device))
    return create_trial_step(recipe, setup, runtime), batch


@pytest.mark.parametrize(("aux", "teacher", "vit"), list(product((False, True), repeat=3)))
def test_table_3_ablations_train_only_their_components(aux, teacher, vit):
    train_step, batch = create_step_and_batch(aux_decoders=aux, teacher=teacher, vit=vit)
    before = copy.deepcopy(dict(train_step.networks.named_parameters()))
    losses = train_step.run(batch, 0, 0.5)
    components = {"unet"} | {
        name for name, is_enabled in {"aux": aux, "teacher": teacher, "vit": vit}.items() if is_enabled
    }
    assert {name.split(".")[0] for name in before} == components
    changed = [name for name, weight in train_step.networks.named_parameters() if not torch.equal(weight, before[name])]
    assert {name.split(".")[0] for name in changed} == components
    assert set(losses) == components | {"total"} | ({"cross"} if vit else set())
    assert len(batch.images) == (2 if aux or teacher or vit else 1)


def test_each_loss_reaches_only_its_networks():
    train_step, batch = create_step_and_batch(vit=True)
    networks = train_step.networks
    networks.teacher.requires_grad_()  # exposes any gradient that reaches the teacher
    logits = replace(networks(batch.images, 1), teacher=train_step.teacher.compute_targets(batch.images[1:]))
    losses = compute_losses(logits, batch.labels, batch.annotated_classes, torch.ones(()), torch.ones(()))
    components = ["unet.encoder", "unet.decoder", "aux.0", "aux.1", "aux.2", "teacher", "vit"]

    def find_components_with_gradient(term):
        networks.zero_grad()
        losses[term].backward(retain_graph=True)
        gradients = {
            component: [weight.grad for weight in networks.get_submodule(component).parameters()]
            for component in components
        }
        return {
            component
            for component in components
            if any(grad is not None and grad.any() for grad in gradients[component])
        }

    unet = {"unet.encoder", "unet.decoder"}
    assert find_components_with_gradient("unet") == unet
    assert find_components_with_gradient("vit") == {"vit"}
    assert find_components_with_gradient("aux") == unet | {"aux.0", "aux.1", "aux.2"}
    assert find_components_with_gradient("teacher") == unet
    assert find_components_with_gradient("cross") == unet | {"vit"}


def test_teacher_gets_noisy_unlabeled_patches_in_training_mode():
    train_step, batch = create_step_and_batch(labeled_batch=2, unlabeled_batch=3)
    teacher_calls = []
    train_step.networks.teacher.register_forward_pre_hook(
        lambda teacher, inputs: teacher_calls.append((teacher.training, *inputs))
    )
    train_step.run(batch, 0, 0)
    ((training, images),) = teacher_calls
    assert training
    assert (images - batch.images[2:]).abs().max() == pytest.approx(0.2)


def test_steps_match_reference_sgd_and_ema():
    train_step, batch = create_step_and_batch()
    reference = copy.deepcopy(train_step.networks)
    trainable_weights = [weight for weight in reference.parameters() if weight.requires_grad]
    velocities = [torch.zeros_like(weight) for weight in trainable_weights]
    for step in range(4):
        train_step.run(batch, step, step / 4)
        schedule_values = compute_schedule_values(train_step.recipe, step, step / 4)
        seed_torch(CPU, 0, RandomStream.NETWORK_NOISE, step)
        teacher_logits = reference.teacher(add_input_noise(batch.images[1:], train_step.recipe.teacher_noise))
        logits = replace(reference(batch.images, 1), teacher=teacher_logits)
        loss = compute_losses(
            logits, batch.labels, batch.annotated_classes, schedule_values.lambda_1, schedule_values.lambda_2
        )["total"]
        with torch.no_grad():
            for weight, velocity, gradient in zip(
                trainable_weights, velocities, torch.autograd.grad(loss, trainable_weights), strict=True
            ):
                weight -= 0.01 * (1 - step / 4) ** 0.9 * velocity.mul_(0.9).add_(gradient + 1e-4 * weight)
            for average, weight in zip(reference.teacher.parameters(), reference.unet.parameters(), strict=True):
                average.copy_((step * average + weight) / (step + 1))
    torch.testing.assert_close(train_step.networks.state_dict(), reference.state_dict())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_losses_match_float32(device, dtype):
    def run_steps(dtype):
        deterministic_settings = {"dropout": "0,0", "aux_decoders": False, "learning_rate": 0.1}
        train_step, batch = create_step_and_batch(Runtime(torch.device(device), dtype), **deterministic_settings)
        return [train_step.run(batch, step, 0)["unet"].item() for step in range(20)]

    float32_losses, mixed_losses = run_steps(torch.float32), run_steps(dtype)
    assert mixed_losses != float32_losses
    assert mixed_losses == pytest.approx(float32_losses, abs=0.1)
    assert mixed_losses[-1] < 0.6 * mixed_losses[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
def test_float16_overflow_skips_the_first_step(device, optimizer):
    train_step, batch = create_step_and_batch(
        Runtime(torch.device(device), torch.float16), optimizer=optimizer, learning_rate=0.003
    )
    train_step.scaler = torch.amp.GradScaler(device, init_scale=2.0**40, backoff_factor=2.0**-32)
    decoder = train_step.networks.unet.decoder
    weights = [(layer.weight, layer.weight.clone()) for layer in (decoder.head, decoder.stages[0].channel_reduction)]
    train_step.run(batch, 0, 0)
    assert all(torch.equal(*pair) for pair in weights)
    train_step.run(batch, 1, 0)
    assert all(0 < (current - before).abs().max() < 0.02 for current, before in weights)
    assert train_step.has_finite_weights()


@pytest.mark.parametrize("settings", [{"vit": True}, {"optimizer": "adamw"}])
def test_step_never_synchronizes_with_the_host(settings):
    operator_names = set()

    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            operator_names.add(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    train_step, batch = create_step_and_batch(**settings)
    with OperatorRecorder():
        apply_affine_transforms(batch.images, batch.labels, torch.eye(2, 3).expand(2, 2, 3))
        train_step.run(batch, 0, 0)
    assert "convolution_backward" in operator_names
    assert not operator_names & {
        "_local_scalar_dense",
        "item",
        "is_nonzero",
        "nonzero",
        "equal",
        "masked_select",
        "_unique2",
    }


def test_state_loads_into_another_memory_format():
    deterministic_settings = {"dropout": "0,0", "aux_decoders": False, "teacher": False}
    first, batch = create_step_and_batch(Runtime(CPU, memory_format=torch.contiguous_format), **deterministic_settings)
    second, _ = create_step_and_batch(**deterministic_settings)
    first.run(batch, 0, 0)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for train_step in (first, second):
        train_step.run(batch, 1, 0)
    torch.testing.assert_close(first.networks.state_dict(), second.networks.state_dict())


@pytest.mark.parametrize("device", DEVICES)
def test_fused_attention_gives_the_same_logits_and_gradients(device):
    train_step, batch = create_step_and_batch(Runtime(torch.device(device)), vit=True)
    vit = train_step.networks.vit.eval()
    results = []
    biases = vit.encoder.layers[0].blocks[1].attn.relative_position_bias_table  # of a block with shifted windows
    for fused in (False, True):
        vit.set_fused_attention(fused)
        logits = vit(batch.images[:1])
        results.append((logits, *torch.autograd.grad(logits.square().sum(), biases)))
    for unfused, fused in zip(*results, strict=True):
        assert (fused - unfused).norm() < 0.01 * unfused.norm()
