"""Renaming an identifier changes no stored key, tensor name or hash.

The expected digests were computed before the codec existed. A mismatch is a format change: do not update them.
"""

import hashlib
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

from dcclnet_core import api
from dcclnet_core.config.loader import load_recipe
from dcclnet_core.data.synthetic import write_phantom
from dcclnet_core.geometry.grid import Grid
from dcclnet_core.inference.tta import InferenceConfig
from dcclnet_core.networks.architecture import Architecture
from dcclnet_core.networks.dcclnet import DCCLNet
from dcclnet_core.networks.factory import build_network
from dcclnet_core.networks.swin_unet import SwinUNet
from dcclnet_core.planning.plan import Plan
from dcclnet_core.preprocessing.pipeline import PreprocessingConfig
from dcclnet_core.preprocessing.reference_statistics import ReferenceStatistics
from dcclnet_core.schemas.cases import Case, Role
from dcclnet_core.schemas.dataset_options import LabelOptions
from dcclnet_core.schemas.label_classes import LabelClass
from dcclnet_core.storage.change_detection.input_files import ChangeTokenCalculator
from dcclnet_core.storage.migrations import migrate
from dcclnet_core.storage.model_metadata import read_model_metadata
from dcclnet_core.storage.project import Lineage
from dcclnet_core.storage.run_config import RunConfig
from dcclnet_core.utils.codec import decode, encode, format_hash_input

from support import REPOSITORY_ROOT

VERSION5 = REPOSITORY_ROOT / "Testing" / "stored" / "version5"
# The keys of these mappings are paths, digests, case names or case indices.
DATA_KEYED_MAPPINGS = ("file_digests", "signatures", "first_sizes", "first_steps")


def list_key_paths(value, prefix=""):
    if isinstance(value, list | tuple):
        return {prefix} | {path for item in value for path in list_key_paths(item, prefix)}
    if not isinstance(value, dict) or prefix.endswith(DATA_KEYED_MAPPINGS):
        return {prefix}
    return {prefix} | {path for key, item in value.items() for path in list_key_paths(item, f"{prefix}/{key}")}


def read_content(path):
    if path.suffix == ".pt":
        return torch.load(path, weights_only=True)
    if path.suffix == ".safetensors":
        return {"metadata": read_model_metadata(path), "tensors": safetensors.torch.load_file(path)}
    return json.loads(path.read_bytes())


def compute_digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@pytest.fixture(scope="module")
def stopped_run(tmp_path_factory):
    """A new run with the data and the recipe of `VERSION5`, stopped after a few steps."""
    directory = tmp_path_factory.mktemp("stored_keys")
    for seed in range(4):
        write_phantom(seed, directory / "scans", directory / "labels" if seed < 2 else None)
    recipe_settings = read_content(VERSION5 / "run.json")["recipe"]
    del recipe_settings["name"]

    def request_stop(event):
        if event.kind == "progress":
            (directory / "run" / "stop").touch()

    api.train(
        directory / "scans",
        labels=directory / "labels",
        out=directory / "run",
        settings=recipe_settings,
        device="cpu",
        on_event=request_stop,
    )
    return directory / "run"


@pytest.mark.parametrize("name", sorted(path.name for path in VERSION5.iterdir()))
def test_new_run_writes_the_keys_of_version5(stopped_run, name):
    assert list_key_paths(read_content(stopped_run / name)) == list_key_paths(read_content(VERSION5 / name))


@pytest.mark.parametrize(
    ("name", "key", "record_type"),
    [
        ("run.json", None, RunConfig),
        ("plan.json", None, Plan),
        ("lineage.json", None, Lineage),
        ("model.safetensors", "architecture", Architecture),
        ("model.safetensors", "preprocessing", PreprocessingConfig),
        ("model.safetensors", "finishing", InferenceConfig),
        ("model.safetensors", "familiar", ReferenceStatistics),
    ],
)
def test_version5_record_encodes_to_the_same_json(name, key, record_type):
    content = read_model_metadata(VERSION5 / name)[key] if key else read_content(VERSION5 / name)
    for header_key in ("format_version", "location", "file_digests"):
        content.pop(header_key, None)
    encoded = json.dumps(encode(decode(record_type, content)), default=lambda path: path.as_posix())
    assert encoded == json.dumps(content)


@pytest.mark.parametrize(("kind", "name"), [("request", "run.json"), ("plan", "plan.json")])
def test_migrate_leaves_version5_unchanged(kind, name):
    assert migrate(kind, read_content(VERSION5 / name)) == read_content(VERSION5 / name)


def test_state_dict_keys_are_frozen():
    recipe = load_recipe("paper", {"vit": False, "average_weights": True})
    architecture = Architecture(1, 4, recipe.widths, recipe.dropout)
    networks = (
        build_network(architecture),
        build_network(Architecture.create_mobilenet_unet(1, 4)),
        DCCLNet(recipe, architecture),
        SwinUNet(1, 4),
    )
    digests = [compute_digest(" ".join(sorted(network.state_dict()))) for network in networks]
    assert digests == ["fd06a6a4ece10634", "5b889ed737eafa32", "df5a610bece92b4c", "d8fdcf25e6cfaab9"]


def test_change_tokens_and_cache_keys_are_frozen():
    options = LabelOptions("complete", None, (("é", "b"),))
    case = Case("a", Path("missing/a.nrrd"), None, "a", Role.TEST, options=options)
    assert ChangeTokenCalculator().compute_token(case) == "2e9b719167e907cb0a7e6443"
    records = Grid((1, 2, 3)), options, PreprocessingConfig(None, "robust"), (LabelClass(1, "a"),)
    assert compute_digest(format_hash_input(records)) == "e6acc9ebf6324a6f"
