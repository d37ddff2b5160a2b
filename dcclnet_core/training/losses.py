"""The DCCLNet losses, by the paper's equation numbers. Eq. 2, the EMA update, is in `teacher/ema_teacher.py`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from dcclnet_core.networks.dcclnet import Logits
from dcclnet_core.schemas.label_classes import IGNORE_INDEX

_DICE_SMOOTHING = 1e-5
_ZERO_PROBABILITY_LOGIT = -1e4  # a logit whose probability is exactly zero; -inf would give NaN gradients


def compute_losses(
    logits: Logits, labels: Tensor, annotated_classes: Tensor | None, lambda_1: Tensor, lambda_2: Tensor
) -> dict[str, Tensor]:
    """Compute the total loss of Eq. 7 and its terms.

    Args:
        logits: The outputs of the enabled networks.
        labels: [L, ...] labels of the first L patches. The remaining patches are unlabeled.
        annotated_classes: [L, K] or None, as in `supervised_loss`.
        lambda_1: The weight of Eqs. 1 and 3.
        lambda_2: The weight of Eq. 6.

    Returns:
        `total`, and the unweighted terms `unet`, `aux`, `teacher`, `vit` and `cross` of the enabled networks.
    """
    labeled_count = len(labels)
    unet = _convert_to_float32(logits.unet)
    unet_probabilities = unet[labeled_count:].softmax(dim=1)
    terms = {"unet": supervised_loss(unet[:labeled_count], labels, annotated_classes)}  # Eq. 4
    if logits.aux:
        terms["aux"] = aux_consistency_loss(
            unet_probabilities, [_convert_to_float32(aux).softmax(dim=1) for aux in logits.aux]
        )
    if logits.teacher is not None:
        terms["teacher"] = teacher_consistency_loss(
            unet_probabilities, _convert_to_float32(logits.teacher).softmax(dim=1)
        )
    if logits.vit is not None:
        vit = _convert_to_float32(logits.vit)
        terms["vit"] = supervised_loss(vit[:labeled_count], labels, annotated_classes)  # Eq. 5
        terms["cross"] = cross_teaching_loss(unet_probabilities, vit[labeled_count:].softmax(dim=1))

    total = (  # Eq. 7
        terms["unet"]
        + terms.get("vit", 0)
        + lambda_1 * (terms.get("aux", 0) + terms.get("teacher", 0))
        + lambda_2 * terms.get("cross", 0)
    )
    return {"total": total} | terms


def aux_consistency_loss(unet: Tensor, aux: Sequence[Tensor]) -> Tensor:
    """Compute Eq. 1 between the probabilities `unet` and each of `aux`. Gradients flow through both sides."""
    return torch.stack([functional.mse_loss(unet, decoder) for decoder in aux]).mean()


def teacher_consistency_loss(unet: Tensor, teacher: Tensor) -> Tensor:
    """Compute Eq. 3 between the probabilities `unet` and `teacher`. The teacher gets no gradient."""
    return functional.mse_loss(unet, teacher.detach())


def supervised_loss(logits: Tensor, labels: Tensor, annotated_classes: Tensor | None) -> Tensor:
    """Compute Eqs. 4 and 5: the mean of the cross-entropy and the Dice loss.

    Args:
        logits: [N, K, H, W] or [N, K, D, H, W].
        labels: [N, ...] class indices. Pixels with `IGNORE_INDEX` do not contribute.
        annotated_classes: [N, K], false for a class that may be present but was labeled as background. None means
            that all classes are annotated.

    Returns:
        The scalar loss.
    """
    logits = logits if annotated_classes is None else _merge_unannotated_classes(logits, annotated_classes)
    target = _encode_one_hot(labels, logits)  # all zero where the label is IGNORE_INDEX
    is_annotated = (labels != IGNORE_INDEX)[:, None]
    cross_entropy = -(target * logits.log_softmax(dim=1)).sum() / is_annotated.sum().clamp(min=1)
    return (cross_entropy + dice_loss(logits.softmax(dim=1) * is_annotated, target)) / 2


def cross_teaching_loss(unet: Tensor, vit: Tensor) -> Tensor:
    """Compute Eq. 6: the Dice loss of the probabilities `unet` and `vit` against each other's argmax."""
    unet_labels, vit_labels = (probabilities.detach().max(dim=1).indices for probabilities in (unet, vit))
    return dice_loss(unet, _encode_one_hot(vit_labels, unet)) + dice_loss(vit, _encode_one_hot(unet_labels, vit))


def dice_loss(probabilities: Tensor, target: Tensor) -> Tensor:
    """Compute one minus the batch soft Dice of `probabilities` and one-hot `target`, averaged over all K classes."""
    summed_axes = (0, *range(2, probabilities.ndim))
    intersection = (probabilities * target).sum(summed_axes)
    denominator = probabilities.square().sum(summed_axes) + target.sum(summed_axes)
    return (1 - (2 * intersection + _DICE_SMOOTHING) / (denominator + _DICE_SMOOTHING)).mean()


def _merge_unannotated_classes(logits: Tensor, annotated_classes: Tensor) -> Tensor:
    """Add each unannotated class's probability to the background, so that predicting it there is not penalized."""
    is_annotated = _add_spatial_axes(annotated_classes[:, 1:], logits)
    background, foreground = logits[:, :1], logits[:, 1:]
    merged = torch.cat([background, foreground.masked_fill(is_annotated, _ZERO_PROBABILITY_LOGIT)], dim=1)
    return torch.cat(
        [merged.logsumexp(dim=1, keepdim=True), foreground.masked_fill(~is_annotated, _ZERO_PROBABILITY_LOGIT)], dim=1
    )


def _encode_one_hot(labels: Tensor, reference: Tensor) -> Tensor:
    class_indices = torch.arange(reference.shape[1], device=reference.device)
    return (labels[:, None] == _add_spatial_axes(class_indices, reference)).to(reference.dtype)


def _add_spatial_axes(values: Tensor, reference: Tensor) -> Tensor:
    return values.reshape(*values.shape, *[1] * (reference.ndim - 2))


def _convert_to_float32(logits: Tensor) -> Tensor:
    # With few classes, a softmax is faster when they are not the innermost axis.
    return logits.float().contiguous()
