"""CUDA-specific training behavior. Tests that also run on the CPU use a fake CUDA graph or memory limit."""

import copy
from dataclasses import replace

import pytest
import torch

from dcclnet_core import api
from dcclnet_core.config.loader import load_recipe
from dcclnet_core.inference.model_file import load_model
from dcclnet_core.planning.plan import Plan
from dcclnet_core.planning.training_setup import resolve_training_setup
from dcclnet_core.runtime.cuda_graph import CUDAGraphRunner
from dcclnet_core.runtime.device import Runtime
from dcclnet_core.storage.run_directory import RunDirectory
from dcclnet_core.training import batch_size_finder
from dcclnet_core.training.train_step import TrainStep

from harness import cuda_graph
from support import SMALL_SETTINGS, TINY_SETTINGS

PAPER_OPTIONS = {"recipe": "paper", "settings": {"vit_weights": "random"}, "device": "cuda"}
MOBILENET_SETTINGS = {"size": 32, "labeled_batch": 4, "teacher": False}
UNET_SETTINGS = MOBILENET_SETTINGS | {"widths": "4,8", "dropout": "0.1,0.1"}
VIT_SETTINGS = TINY_SETTINGS | {"vit": True, "labeled_batch": 1, "unlabeled_batch": 1}
UNET_3D_SETTINGS = {"spatial_dims": 3, "window": 32, "window_depth": 16, "teacher": False}
CPU_CASES = [
    ("paper", VIT_SETTINGS, torch.float32),
    ("auto", MOBILENET_SETTINGS, torch.float32),
    ("auto", UNET_SETTINGS, torch.float16),
    ("auto", UNET_3D_SETTINGS, torch.float32),
]
GPU_CASES = [
    (name, settings, dtype)
    for name, settings in (("paper", VIT_SETTINGS), ("auto", MOBILENET_SETTINGS), ("auto", UNET_3D_SETTINGS))
    for dtype in (torch.float32, torch.bfloat16, torch.float16)
]


@pytest.mark.parametrize(
    ("device", "name", "settings", "dtype"),
    [
        *(("cpu", *case) for case in CPU_CASES),
        *(pytest.param("cuda", *case, marks=pytest.mark.cuda) for case in GPU_CASES),
    ],
)
def test_replayed_steps_equal_eager_steps(monkeypatch, device, name, settings, dtype):
    """Batches, rates and random draws all change from step to step."""
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    recipe, runtime = load_recipe(name, settings), Runtime(torch.device(device), dtype)
    setup = resolve_training_setup(recipe, 1, 3, anisotropy=1)
    eager, replayed = (
        batch_size_finder.create_trial_step(replace(recipe, cuda_graphs=is_enabled), setup, runtime)
        for is_enabled in (False, True)
    )
    if device == "cpu":
        cuda_graph.patch_cuda_graphs(monkeypatch)
        replayed.graph_runner = CUDAGraphRunner(runtime.device)
    for train_step in (eager, replayed):  # the default initial scale overflows, which would skip steps
        train_step.scaler = torch.amp.GradScaler(device, init_scale=256, enabled=dtype is torch.float16)
    assert replayed.graph_runner and not eager.graph_runner
    torch.manual_seed(0)
    batches = [batch_size_finder.create_random_batch(setup, runtime) for _ in range(5)]

    def run_steps(train_step, step_indices):
        return [train_step.run(batches[step], step, step / 5) for step in step_indices]

    def flatten_weights(train_step):
        return torch.cat([tensor.flatten() for tensor in train_step.networks.state_dict().values() if tensor.dim() > 1])

    run_steps(replayed, range(3))  # GPU sums are nondeterministic, so both continue from these warmup steps
    eager.load_state_dict(copy.deepcopy(replayed.state_dict()))
    initial_weights = flatten_weights(eager)
    gpu_tolerance = 0.02 if dtype is torch.float32 else 0.2
    tolerance = 1e-6 if device == "cpu" else gpu_tolerance
    torch.testing.assert_close(run_steps(replayed, (3, 4)), run_steps(eager, (3, 4)), rtol=tolerance / 10, atol=1e-6)
    assert (
        (flatten_weights(replayed) - flatten_weights(eager)).norm()
        <= tolerance * (flatten_weights(eager) - initial_weights).norm()
        > 0
    )


@pytest.mark.cuda
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_eager_and_replayed_runs_resume_on_gpu_and_then_on_cpu(
    phantom_dataset, tmp_path, monkeypatch, graphs, precision
):
    run = tmp_path / "run"
    original_run = TrainStep.run

    def run_and_request_stop(train_step, batch, step, progress):
        if step in (99, 289):
            (run / "stop").touch()
        return original_run(train_step, batch, step, progress)

    monkeypatch.setattr(TrainStep, "run", run_and_request_stop)
    settings = SMALL_SETTINGS | {"cuda_graphs": graphs, "precision": precision}
    assert api.train(phantom_dataset, out=run, steps=300, settings=settings, device="cuda").steps == 100
    assert api.resume(run).steps == 290
    result = api.resume(run, device="cpu")
    assert result.finished and result.validation_dice > 0.8


@pytest.mark.cuda
def test_gpu_segmentation_matches_cpu(trained_run, phantom_dataset, tmp_path):
    for device in ("cpu", "cuda"):
        api.segment(trained_run.model, phantom_dataset.parent / "scans", out=tmp_path / device, device=device)
    assert api.evaluate(tmp_path / "cuda", tmp_path / "cpu").mean.dice > 0.98


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_paper_recipe_uses_less_than_8_gb(phantom_dataset, tmp_path, precision):
    torch.cuda.empty_cache()
    baseline_bytes = torch.cuda.memory_reserved()
    api.train(
        phantom_dataset,
        out=tmp_path / "run",
        steps=5,
        **PAPER_OPTIONS | {"settings": PAPER_OPTIONS["settings"] | {"precision": precision}},
    )
    assert Plan.load(RunDirectory(tmp_path / "run")).setup.batch_size == 16
    assert torch.cuda.max_memory_reserved() - baseline_bytes < 8e9


@pytest.mark.cuda
def test_paper_recipe_trains_in_3_gb(phantom_dataset, tmp_path):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(3e9 / torch.cuda.mem_get_info()[1])
    try:
        assert api.train(phantom_dataset, out=tmp_path / "run", steps=5, **PAPER_OPTIONS).finished
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert Plan.load(RunDirectory(tmp_path / "run")).setup.batch_size < 16


@pytest.mark.cuda
def test_gpu_out_of_memory_is_reported_and_resumable(train_tiny_model, tmp_path):
    def exhaust_gpu_memory(event):
        if event.kind == "progress":
            torch.empty(2**42, dtype=torch.uint8, device="cuda")

    with pytest.raises(api.EngineError, match="out of memory"):
        train_tiny_model(device="cuda", on_event=exhaust_gpu_memory)
    assert api.resume(tmp_path / "run").finished


@pytest.mark.parametrize(("max_batch_size", "expected"), [(16, (8, 8)), (9, (4, 4)), (0, (1, 1))])
def test_batch_size_is_reduced_to_fit_with_a_warning(train_tiny_model, monkeypatch, max_batch_size, expected):
    def fits_in_memory(recipe, setup, runtime):
        batch_size_finder.run_trial_steps(recipe, setup, runtime)
        return setup.batch_size <= max_batch_size

    monkeypatch.setattr(batch_size_finder, "fits_in_gpu_memory", fits_in_memory)
    events = []
    result = train_tiny_model(steps=2, settings={"labeled_batch": 8, "unlabeled_batch": 8}, on_event=events.append)
    recipe = load_model(result.model).training_metadata["recipe"]
    assert (recipe["labeled_batch"], recipe["unlabeled_batch"]) == expected
    assert any("too little free memory" in event.message for event in events) == (max_batch_size < 16)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("name", "settings"), [("paper", VIT_SETTINGS), ("auto", MOBILENET_SETTINGS)])
def test_mixed_precision_logits_match_float32(name, settings, dtype):
    recipe, runtime = load_recipe(name, settings), Runtime(torch.device("cuda"), dtype)
    setup = resolve_training_setup(recipe, 1, 3, anisotropy=1)
    networks = batch_size_finder.create_trial_step(recipe, setup, runtime).networks.eval()
    images = batch_size_finder.create_random_batch(setup, runtime).images
    for network in filter(None, (networks.unet, networks.vit)):
        with runtime.autocast():
            mixed_logits = network(images)
        expected = network(images)
        assert (mixed_logits - expected).norm() < 0.05 * expected.norm()
