"""The native product of 4-bit weights against the torch reference, at every instruction level."""

from dataclasses import replace

import pytest
import torch

from four_bits import GROUPINGS, UNEVEN_TABLE, random_weight
from lorgnette.core.four_bit import FourBitWeight
from lorgnette.ops.four_bit import ChunkArranger
from lorgnette.ops.reference import Reference

REFERENCE = Reference()
# Rounding a chunk of Gaussian inputs to 8 bits gives an error of about 0.005.
TOLERANCE = 0.012

each_table = pytest.mark.parametrize("table", [None, UNEVEN_TABLE], ids=["integers", "table"])
each_grouping = pytest.mark.parametrize("groups", GROUPINGS.values(), ids=GROUPINGS)


def multiply(ops, x, *parts, gated=False):
    return ops.linear(x, [ops.projection(ops.matrix(parts, gated=gated))])


def worst_row_error(result, expected):
    return ((result - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


@each_grouping
def test_each_weight_is_kept_exactly(native, groups):
    """A row with one input that is not 0 is not rounded, so it reads a column of weights."""
    parts = [random_weight(outputs, groups) for outputs in (37, 5)]
    columns = multiply(native, torch.eye(len(groups)) * 127, *parts)
    assert torch.equal(columns.T, torch.cat([part.dequantize() for part in parts]) * 127)


def test_a_tables_levels_are_kept_to_8_bits(native):
    weight = random_weight(20, torch.zeros(64, dtype=torch.int64), UNEVEN_TABLE)
    errors = multiply(native, torch.eye(64), weight).T - weight.dequantize()
    assert (errors / weight.scales).abs().max() < 1 / 200


@each_table
@each_grouping
@pytest.mark.parametrize(("rows", "gated"), [(1, False), (29, True)])
def test_products(native, groups, table, rows, gated):
    x = torch.randn(rows, len(groups))
    parts = [random_weight(101, groups, table) for _ in range(2)]
    result = multiply(native, x, *parts, gated=gated)
    expected = multiply(REFERENCE, x, *parts, gated=gated)
    assert worst_row_error(result, expected) < TOLERANCE * (2 if gated else 1)


@pytest.mark.parametrize("table", [None, (-1.0,) + (0.0,) * 14 + (1.0,)], ids=["integers", "table"])
def test_products_of_the_largest_codes_do_not_saturate(native, table):
    codes = torch.tensor([[0], [15]], dtype=torch.uint8).repeat(1, 4096)
    zeros = torch.tensor([[0 if table else 16], [0]], dtype=torch.uint8)
    weight = FourBitWeight(codes, torch.ones(2, 1), zeros, torch.zeros(4096).long(), table)
    x = torch.tensor([[3.0], [-3.0], [0.0]]).repeat(1, 4096)
    expected = multiply(REFERENCE, x, weight)
    torch.testing.assert_close(multiply(native, x, weight), expected, rtol=1e-4, atol=0)


def test_an_outlier_does_not_coarsen_the_inputs_beside_it(native):
    weight = random_weight(96, torch.arange(300) // 128)
    x = torch.randn(4, 300)
    for outlier in 7, 299:
        x[:, outlier] = 100
        weight.codes[:, outlier] = 5
    weight.zeros.fill_(5)  # The outliers' weights are 0, so the result shows only their harm.
    assert worst_row_error(multiply(native, x, weight), multiply(REFERENCE, x, weight)) < TOLERANCE


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_stays_so_and_harms_no_other(native, poison):
    weight = random_weight(20, GROUPINGS["act-order"])
    x = torch.randn(3, 256)
    clean = multiply(native, x, weight)
    x[1, 70] = poison
    result = multiply(native, x, weight)
    assert not result[1].isfinite().any()
    assert torch.equal(result[[0, 2]], clean[[0, 2]])


def test_parts_that_cannot_be_one_4_bit_matrix_are_multiplied_in_8_bits(native):
    ordered = random_weight(50, torch.arange(256) // 64)
    x = torch.randn(3, 256)
    assert ChunkArranger().arrange([ordered, ordered]) is not None
    for parts in [
        [ordered, torch.randn(50, 256) / 16],
        [ordered, random_weight(50, GROUPINGS["act-order"])],
        [ordered, random_weight(50, ordered.group_of_input, UNEVEN_TABLE)],
        [random_weight(100, torch.arange(256) // 16)],
    ]:
        assert ChunkArranger().arrange(parts) is None
        error = worst_row_error(multiply(native, x, *parts), multiply(REFERENCE, x, *parts))
        assert error < TOLERANCE


def test_widening_is_announced_once_for_each_cause(native, caplog):
    native.matrix([random_weight(4, torch.arange(64) // 32)])
    native.matrix([torch.randn(4, 64)])
    assert not caplog.text
    for _ in range(2):
        native.matrix([random_weight(4, torch.arange(64) // 16)])
        native.matrix([random_weight(4, torch.arange(64) // 32), torch.randn(4, 64)])
    assert caplog.text.count("too small") == caplog.text.count("not quantized alike") == 1


def test_groups_of_whole_chunks_get_one_scale_each():
    chunked = ChunkArranger().arrange([random_weight(4, GROUPINGS["a short last group"])])
    assert (chunked.order, chunked.chunks_per_scale) == (None, 4)
    assert chunked.group_of_scale.tolist() == [0, 1, 2]


class MixedBatch:
    """Rows of the base, of a low-rank term, and of adapters that replace the whole matrix."""

    def __init__(self, table, rows=41):
        self.weight = random_weight(150, GROUPINGS["a shard with act-order"], table)
        self.other = replace(self.weight, group_of_input=self.weight.group_of_input.sort().values)
        self.floats = torch.randn(150, 256) / 16
        self.low_rank = (torch.randn(9, 256) / 16, torch.randn(150, 9) / 3)
        self.norms = torch.rand(4, 256) + 0.5
        self.x = torch.randn(rows, 256)
        # Some rows have an outlier, each in a place of its own, and so a second term there.
        self.x[range(0, rows, 3), range(0, 6 * rows, 18)] = 30
        self.residual = torch.randn(rows, 150)
        self.slots = torch.randint(4, (rows,), dtype=torch.int32)

    def prepare(self, ops):
        base = ops.matrix([self.weight])
        projections = [
            ops.projection(base),
            ops.projection(base, self.low_rank),
            ops.projection(ops.matrix([self.floats]), self.low_rank),
            ops.projection(ops.matrix([self.other])),
        ]
        norms = [ops.norm_weights(weight, None, 1e-5, centred=False) for weight in self.norms]

        def run(rows=slice(None)):
            residual = self.residual[rows]
            return ops.linear(
                self.x[rows], projections, self.slots[rows], norms=norms, residual=residual
            )

        return run


@each_table
def test_rows_of_4_and_of_8_bits_share_a_batch(native, table):
    batch = MixedBatch(table)
    assert worst_row_error(batch.prepare(native)(), batch.prepare(REFERENCE)()) < TOLERANCE


@each_table
@pytest.mark.parametrize("num_slots", [2, 4])
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(native, table, num_slots):
    batch = MixedBatch(table)
    batch.slots %= num_slots
    run = batch.prepare(native)
    together = run()
    usual_threads = torch.get_num_threads()
    try:
        for size, threads in [(1, 1), (5, 3), (17, usual_threads)]:
            torch.set_num_threads(threads)
            apart = [run(slice(first, first + size)) for first in range(0, len(together), size)]
            assert torch.equal(torch.cat(apart), together)
    finally:
        torch.set_num_threads(usual_threads)


def test_a_capture_follows_rows_that_change_their_format(native):
    batch = MixedBatch(None)
    batch.slots.zero_()
    run = batch.prepare(native)
    replay = native.capture(run)
    for rows in 41, 7, 41:
        assert torch.equal(replay(rows)[:rows], run()[:rows])
        batch.slots.random_(4)


def test_rows_of_an_8_bit_matrix_are_read_back(native):
    weight = torch.randn(70, 150) * torch.rand(150).add(0.2)
    matrix = native.matrix([weight])
    outputs = torch.tensor([69, 0, 33, 33, 16])
    assert worst_row_error(native.matrix_rows(matrix, outputs), weight[outputs]) < 0.01
    with pytest.raises(ValueError, match="outside the matrix"):
        native.matrix_rows(matrix, torch.tensor([70]))
