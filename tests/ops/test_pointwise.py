import pytest
import torch

from lorgnette.ops.reference import Reference


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("width", [2, 15, 72, 576, 4304])
def test_norm(native, width, centred):
    x = torch.randn(6, width) * torch.tensor([1, 1e-6, 1e12, 0, 1, 1])[:, None]
    x[4] += 20
    x[5, 0] = 1e5
    weights, residual = torch.randn(2, 2, width), torch.randn(6, width)
    slots = torch.tensor([0, 1, 1, 0, 1, 0], dtype=torch.int32)
    result, expected = (
        ops.norm(
            x, [ops.norm_weights(w, b, 1e-6, centred=centred) for w, b in weights], slots, residual
        )
        for ops in (native, Reference())
    )
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("dim", [6, 64, 72, 80, 96, 128, 256])
def test_rotate_changes_only_the_columns_it_is_given(native, dim, normed):
    x, angles, weights = torch.randn(5, 4 * dim), torch.rand(5, dim // 2) * 1e4, torch.randn(2, dim)
    slots = torch.tensor([1, 0, 0, 1, 1], dtype=torch.int32)
    result, expected = x.clone(), x.clone()
    for ops, target in (native, result), (Reference(), expected):
        norms = [
            ops.norm_weights(weight, None, 1e-6, centred=False) for weight in weights if normed
        ]
        ops.rotate(target[:, : 3 * dim], angles.cos(), angles.sin(), norms, slots)
    torch.testing.assert_close(result, expected)
    assert torch.equal(result[:, 3 * dim :], x[:, 3 * dim :])
