"""Each of the paper's equations, against a hand-computed example with two classes and two pixels."""

from math import exp, log

import pytest
import torch

from dcclnet_core.config.loader import load_recipe
from dcclnet_core.networks.dcclnet import Logits
from dcclnet_core.schemas.label_classes import IGNORE_INDEX
from dcclnet_core.training.losses import (
    aux_consistency_loss,
    compute_losses,
    cross_teaching_loss,
    supervised_loss,
    teacher_consistency_loss,
)
from dcclnet_core.training.optim.schedules import compute_schedule_values
from dcclnet_core.training.teacher.ema_teacher import update_ema_weights

ALL_ANNOTATED = torch.ones(1, 2, dtype=torch.bool)
LABELS = torch.tensor([[[1, 0]]])
SMOOTHING = 1e-5


def create_probabilities(*patches):
    """Each patch gives the foreground probability of its pixels."""
    foreground = torch.tensor(patches)[:, None, None]
    return torch.cat([1 - foreground, foreground], dim=1)


def compute_dice_term(intersection, squared_sum, target_sum):
    return 1 - (2 * intersection + SMOOTHING) / (squared_sum + target_sum + SMOOTHING)


# Foreground 0.8, 0.4 against labels 1, 0.
UNET_SUPERVISED = (
    -(log(0.8) + log(0.6)) / 2 + (compute_dice_term(0.6, 0.40, 1) + compute_dice_term(0.8, 0.80, 1)) / 2
) / 2
# Foreground 0.5, 0.1 against labels 1, 0.
VIT_SUPERVISED = (
    -(log(0.5) + log(0.9)) / 2 + (compute_dice_term(0.9, 1.06, 1) + compute_dice_term(0.5, 0.26, 1)) / 2
) / 2
# The UNet predicts 0.9, 0.3, so its labels are 1, 0. The ViT predicts 0.6, 0.7, so its labels are 1, 1.
CROSS = (compute_dice_term(0, 0.50, 0) + compute_dice_term(1.2, 0.90, 2)) / 2 + (
    compute_dice_term(0.3, 0.25, 1) + compute_dice_term(0.6, 0.85, 1)
) / 2
AUX_OUTPUTS = [(0.8, 0.3), (0.9, 0.5), (0.6, 0.7)]
AUX = ((0.01 + 0) / 2 + (0 + 0.04) / 2 + (0.09 + 0.16) / 2) / 3
TEACHER = (0.04 + 0.01) / 2  # for 0.7, 0.4


def test_eq_1_averages_three_mean_squared_errors():
    loss = aux_consistency_loss(create_probabilities((0.9, 0.3)), [create_probabilities(aux) for aux in AUX_OUTPUTS])
    assert loss.item() == pytest.approx(AUX)


def test_eq_2_moves_teacher_toward_student():
    teacher, student = [torch.tensor([1.0, -2.0])], [torch.tensor([3.0, 8.0])]
    update_ema_weights(teacher, student, torch.tensor(0.99))
    assert teacher[0].tolist() == pytest.approx([1.02, -1.9])
    assert student[0].tolist() == [3, 8]


def test_eq_3_is_a_mean_squared_error():
    assert teacher_consistency_loss(
        create_probabilities((0.9, 0.3)), create_probabilities((0.7, 0.4))
    ) == pytest.approx(TEACHER)


def test_eqs_4_and_5_average_cross_entropy_and_dice():
    assert supervised_loss(create_probabilities((0.8, 0.4)).log(), LABELS, ALL_ANNOTATED) == pytest.approx(
        UNET_SUPERVISED
    )
    assert supervised_loss(create_probabilities((0.5, 0.1)).log(), LABELS, ALL_ANNOTATED) == pytest.approx(
        VIT_SUPERVISED
    )


def test_dice_loss_sums_over_the_batch():
    two_patches = create_probabilities((0.8,), (0.4,)).log()
    loss = supervised_loss(two_patches, LABELS.view(2, 1, 1), ALL_ANNOTATED.expand(2, 2))
    assert loss == pytest.approx(UNET_SUPERVISED)


def test_eq_6_uses_the_other_networks_argmax():
    assert cross_teaching_loss(create_probabilities((0.9, 0.3)), create_probabilities((0.6, 0.7))) == pytest.approx(
        CROSS
    )


def test_eq_7_weights_the_labeled_and_unlabeled_terms():
    logits = Logits(
        unet=create_probabilities((0.8, 0.4), (0.9, 0.3)).log() + 3,
        vit=create_probabilities((0.5, 0.1), (0.6, 0.7)).log() - 1,
        aux=[create_probabilities(aux).log() for aux in AUX_OUTPUTS],
        teacher=create_probabilities((0.7, 0.4)).log(),
    )
    losses = compute_losses(logits, LABELS, ALL_ANNOTATED, torch.tensor(0.3), torch.tensor(4.5))
    terms = {"unet": UNET_SUPERVISED, "vit": VIT_SUPERVISED, "aux": AUX, "teacher": TEACHER, "cross": CROSS}
    total = UNET_SUPERVISED + VIT_SUPERVISED + 0.3 * (AUX + TEACHER) + 4.5 * CROSS
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(terms | {"total": total}, rel=1e-5)


def test_ignored_pixels_add_no_loss_or_gradient():
    logits = create_probabilities((0.8, 0.4, 0.99)).log().requires_grad_()
    loss = supervised_loss(logits, torch.tensor([[[1, 0, IGNORE_INDEX]]]), ALL_ANNOTATED)
    loss.backward()
    assert loss.item() == pytest.approx(UNET_SUPERVISED)
    assert not logits.grad[..., 2].any()
    assert supervised_loss(logits, torch.full((1, 1, 3), IGNORE_INDEX), ALL_ANNOTATED).item() == 0


def test_unannotated_class_counts_as_background():
    def compute_loss(background, unannotated):
        three_classes = torch.tensor([background, (0.8, 0.4), unannotated]).view(1, 3, 1, 2)
        return supervised_loss(three_classes.log(), LABELS, torch.tensor([[True, True, False]])).item()

    expected = (
        -(log(0.8) + log(0.6)) / 2 + (compute_dice_term(0.6, 0.40, 1) + compute_dice_term(0.8, 0.80, 1) + 0) / 3
    ) / 2
    assert compute_loss((0.19, 0.59), (0.01, 0.01)) == pytest.approx(expected)
    assert compute_loss((0.05, 0.10), (0.15, 0.50)) == pytest.approx(expected)


def test_schedules_match_the_paper_at_every_step():
    recipe = load_recipe("paper")
    for step in range(30_000):
        weight = 0.01 * exp(-5 * (1 - step // 150 / 200) ** 2)
        expected = (0.01 * (1 - step / 30_000) ** 0.9, weight, 15 * weight, min(0.99, step / (step + 1)))
        actual = compute_schedule_values(recipe, step, step / 30_000)[:4]  # the paper has no weight averaging
        assert max(abs(value - reference) for value, reference in zip(actual, expected, strict=True)) < 1e-12, step
    assert [compute_schedule_values(recipe, 0, progress).lambda_1 / 0.01 for progress in (0, 0.5, 1)] == pytest.approx(
        [0.0067, 0.287, 1], abs=5e-4
    )
