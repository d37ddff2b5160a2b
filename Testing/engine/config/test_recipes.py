import json
from dataclasses import fields

import pytest

from dcclnet_core.config.loader import load_recipe
from dcclnet_core.config.recipe import Recipe
from dcclnet_core.errors import InputError
from dcclnet_core.messages import attach_templates

from support import REPOSITORY_ROOT


def test_paper_recipe_has_published_hyperparameters():
    recipe = load_recipe("paper")
    assert (recipe.steps, recipe.size, recipe.labeled_batch, recipe.unlabeled_batch) == (30_000, 224, 8, 8)
    assert recipe.aux_decoders and recipe.teacher and recipe.vit and recipe.vit_weights == "imagenet"
    assert (recipe.feature_noise, recipe.feature_drop, recipe.feature_dropout) == (0.3, (0.6, 0.9), 0.3)
    assert recipe.dropout == (0.05, 0.1, 0.2, 0.3, 0.5)


def test_recipe_file_inherits_from_base_and_overrides_take_precedence(tmp_path):
    text = "base: paper\nlearning-rate: 1e-3\nvit: no\nsteps: 1e3\nvit_weights: weights\\swin.pth\n"
    (tmp_path / "custom.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    recipe = load_recipe(tmp_path / "custom.yaml", {"minutes": "2", "Labelled_Batch": "3"})
    assert (recipe.learning_rate, recipe.vit, recipe.size, recipe.labeled_batch) == (0.001, False, 224, 3)
    assert (recipe.steps, recipe.minutes, recipe.vit_weights) == (None, 2, str(tmp_path / "weights" / "swin.pth"))


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"lerning_rate": "0.1"}, "Did you mean 'learning_rate'"),
        ({"optimizer": "adam"}, "Did you mean 'adamw'"),
        ({"vit": "maybe"}, "true or false"),
        ({"learning_rate": "0,01"}, "Use a number"),
        ({"learning_rate": "nan"}, "must lie from"),
        ({"steps": float("inf")}, "an integer"),
        ({"steps": "2.5"}, "an integer"),
        ({"minutes": "-1"}, "must lie from"),
        ({"steps": 5, "minutes": 5}, "not both"),
        ({"size": "100"}, "multiple of 16"),
        ({"widths": "8,16"}, "one value each per level"),
    ],
)
def test_invalid_setting_raises_error_with_remedy(overrides, expected_message):
    with pytest.raises(InputError, match=expected_message) as error_info:
        load_recipe("paper", overrides)
    json.dumps(attach_templates({"error": error_info.value.message}), allow_nan=False)


def test_every_setting_is_documented():
    manual = (REPOSITORY_ROOT / "docs" / "settings.md").read_text(encoding="utf-8")
    assert [field.name for field in fields(Recipe)[1:] if f"`{field.name}`" not in manual] == []
