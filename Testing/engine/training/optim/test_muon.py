import pytest
import torch

from dcclnet_core.training.optim.muon import Muon


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_muon_update_is_the_orthogonalized_gradient(memory_format):
    torch.manual_seed(0)
    shapes = (8, 4, 3, 3), (8, 20, 1, 1), (24, 8, 1, 1), (32, 1, 3, 3)
    weights = [
        (scale * torch.randn(shape)).contiguous(memory_format=memory_format) for scale, shape in enumerate(shapes, 1)
    ]
    initial_weights = [weight.clone() for weight in weights]
    for weight in weights:
        weight.grad = 1e-3 * torch.randn_like(weight)
    muon = Muon(weights, 0.9)
    muon.param_groups[0]["lr"] = torch.tensor(0.01)
    muon.step()
    for initial_weight, weight in zip(initial_weights, weights, strict=True):
        left_vectors, _, right_vectors = torch.linalg.svd(weight.grad.flatten(1), full_matrices=False)
        update = (initial_weight - weight).flatten(1) / (0.01 * initial_weight.norm()) * len(right_vectors) ** 0.5
        singular_values = left_vectors.T @ update @ right_vectors.T
        assert torch.allclose(singular_values, singular_values.diag().diag(), atol=0.01)
        assert 0.6 < singular_values.diag().min() <= singular_values.diag().max() < 1.25
