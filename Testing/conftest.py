import os

import pytest
import torch
from hypothesis import settings

from dcclnet_core import api
from dcclnet_core.data.synthetic import write_phantom

from support import SMALL_SETTINGS, TINY_SETTINGS, save_dataset

# The test networks are too small to benefit from more threads, and pytest runs two workers.
os.environ["OMP_NUM_THREADS"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU")


def write_phantom_dataset(directory):
    cases = []
    for seed, role in enumerate(["labelled", "labelled", "unlabelled", "unlabelled", "validation", "test"]):
        scan_path = write_phantom(seed, directory / "scans", directory / "labels")
        cases.append({"image": scan_path, "label": directory / "labels" / f"{scan_path.stem}.seg.nrrd", "role": role})
    return save_dataset(directory / "dataset.yaml", cases)


@pytest.fixture(scope="session")
def phantom_dataset(tmp_path_factory):
    """A read-only dataset YAML of phantoms 0 and 1 (labeled), 2 and 3 (unlabeled), 4 (validation) and 5 (test)."""
    return write_phantom_dataset(tmp_path_factory.mktemp("phantoms"))


@pytest.fixture
def mutable_phantom_dataset(tmp_path):
    """A per-test copy of `phantom_dataset`, whose files may be modified."""
    return write_phantom_dataset(tmp_path / "data")


@pytest.fixture
def train_tiny_model(phantom_dataset, tmp_path):
    def train_model(name="run", data=phantom_dataset, settings=None, **options):
        options.setdefault("device", "cpu")
        if "minutes" not in options:
            options.setdefault("steps", 30)
        return api.train(data, out=tmp_path / name, settings=TINY_SETTINGS | (settings or {}), **options)

    return train_model


@pytest.fixture(scope="session")
def trained_run(phantom_dataset, tmp_path_factory):
    """The result of a training run that has converged on `phantom_dataset`."""
    run_directory = tmp_path_factory.mktemp("trained") / "run"
    return api.train(phantom_dataset, out=run_directory, steps=200, settings=SMALL_SETTINGS, device="cpu")
