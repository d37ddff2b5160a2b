import pytest

from dcclnet_core.config.loader import load_recipe
from dcclnet_core.networks.architecture import ArchitectureName
from dcclnet_core.planning.training_setup import SamplerKind, TeacherKind, resolve_training_setup


@pytest.mark.parametrize(
    ("recipe_name", "settings", "sampler_kind", "teacher_kind", "unlabeled_patch_count"),
    [
        ("paper", {}, SamplerKind.SLICE, TeacherKind.CONSISTENCY, 8),
        ("paper", {"teacher_labels": True}, SamplerKind.SLICE, TeacherKind.CONSISTENCY, 8),
        ("auto", {"teacher": True}, SamplerKind.PATCH, TeacherKind.PSEUDO_LABELS, 0),
        ("auto", {"teacher": True, "teacher_labels": False}, SamplerKind.PATCH, TeacherKind.CONSISTENCY, 2),
        ("auto", {"teacher": False, "size": 64}, SamplerKind.PATCH, TeacherKind.NONE, 0),
    ],
)
def test_settings_resolve_to_named_modes(recipe_name, settings, sampler_kind, teacher_kind, unlabeled_patch_count):
    setup = resolve_training_setup(load_recipe(recipe_name, {"window": 64} | settings), 1, 2)
    assert (setup.sampler_kind, setup.teacher_kind) == (sampler_kind, teacher_kind)
    assert setup.unlabeled_patch_count == unlabeled_patch_count
    assert setup.patch_size == (64, 64)
    expected_name = ArchitectureName.UNET if recipe_name == "paper" else ArchitectureName.MOBILENET_UNET
    assert setup.architecture.name is expected_name
