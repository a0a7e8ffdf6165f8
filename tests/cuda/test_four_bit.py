"""The Triton product of 4-bit weights against the torch reference."""

import pytest
import torch

from four_bits import GROUPINGS, UNEVEN_TABLE, random_weight
from lorgnette.ops.choice import choose_ops
from lorgnette.ops.reference import Reference


def multiply(ops, x, *parts):
    return ops.linear(x.to(ops.device), [ops.projection(ops.matrix(parts))]).cpu()


@pytest.mark.parametrize("groups", GROUPINGS.values(), ids=GROUPINGS)
def test_integers_are_not_rounded_again_in_16_bits(gpu, groups):
    parts = [random_weight(outputs, groups) for outputs in (37, 30)]
    x = torch.randn(3, len(groups)).bfloat16().float()
    result = multiply(choose_ops("cuda", "bfloat16"), x, *parts)
    torch.testing.assert_close(result, multiply(Reference(), x, *parts), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2)])
def test_a_table(gpu, dtype, tolerance):
    weight = random_weight(20, GROUPINGS["one group"], UNEVEN_TABLE)
    x = torch.randn(35, 77)
    result = multiply(choose_ops("cuda", dtype), x, weight)
    torch.testing.assert_close(result, multiply(Reference(), x, weight), rtol=0, atol=tolerance)


def test_a_weight_takes_half_a_byte(gpu):
    matrix = choose_ops("cuda", "bfloat16").matrix([random_weight(64, GROUPINGS["act-order"])])
    assert matrix.weight.nbytes == 64 * 256 // 2


def test_a_row_has_the_same_bits_in_any_batch(gpu):
    ops = choose_ops("cuda", "bfloat16")
    weight = random_weight(20, GROUPINGS["groups of 32"])
    x = torch.randn(40, 96)
    assert torch.equal(multiply(ops, x[33:34], weight), multiply(ops, x, weight)[33:34])


def test_a_graph_mixes_the_base_a_low_rank_term_and_a_replaced_matrix(gpu):
    weight = random_weight(30, GROUPINGS["act-order"])
    replaced = torch.randn(30, 256) / 16
    low_rank = (torch.randn(4, 256) / 16, torch.randn(30, 4))
    x = torch.randn(4, 256)

    def compute(ops):
        base = ops.matrix([weight])
        projections = [
            ops.projection(base),
            ops.projection(base, low_rank),
            ops.projection(ops.matrix([replaced])),
        ]
        rows = x.to(ops.device)
        slots = torch.tensor([2, 0, 1, 0], dtype=torch.int32).to(ops.device)
        replay = ops.capture(lambda: ops.linear(rows, projections, slots))
        return replay(4).cpu()

    result = compute(choose_ops("cuda", "float32"))
    torch.testing.assert_close(result, compute(Reference()), rtol=0, atol=1e-4)
