"""The native linear layer against its torch twin, at every instruction level."""

import pytest
import torch

from lorgnette.ops.interface import NumberFormat
from lorgnette.ops.reference import Reference

REFERENCE = Reference()


def allowed(native, number_format):
    """A row's relative error. Rounding a Gaussian that peaks within 4.5 sigma to +-L adds 4.5 / L / sqrt(12), twice."""
    limit = 63 if number_format is NumberFormat.FAST and "AVX2" in native.description else 127
    return 4.5 / limit / 12**0.5 * 2**0.5


def row_error(result, expected, size=None):
    return (
        ((result - expected).norm(dim=1) / (expected.norm(dim=1) if size is None else size))
        .max()
        .item()
    )


def on_both(native, compute):
    return compute(native), compute(REFERENCE)


@pytest.mark.parametrize("number_format", NumberFormat)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [
        (1, 576, 960),
        (2, 3, 5),
        (5, 63, 33),
        (12, 64, 32),
        (13, 65, 31),
        (25, 4304, 72),
        (7, 72, 4304),
        (2100, 130, 17),
    ],
)
def test_ragged_shapes(native, number_format, rows, inputs, outputs):
    x, weight = torch.randn(rows, inputs), torch.randn(outputs, inputs)
    result, expected = on_both(
        native,
        lambda ops: ops.linear(
            x, [ops.projection(ops.matrix([weight], number_format=number_format))]
        ),
    )
    typical = x.norm(dim=1) * weight.norm() / inputs**0.5
    assert row_error(result, expected, typical) < allowed(native, number_format) * (
        1 + 3 / outputs**0.5
    )


@pytest.mark.parametrize("number_format", NumberFormat)
@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_products_of_the_largest_codes_do_not_saturate(native, number_format, size):
    """A lone value in each group turns into a flat vector, so every code is +-L and all products have one sign."""
    x = torch.zeros(3, 8192)
    x[:, 5::64] = torch.tensor([[size], [-size], [0.0]])
    weight = (
        torch.stack([x[0].sign(), -x[0].sign()]) * 127 * 63 / 1024
    )  # whose step is exact in 16 bits
    result, expected = on_both(
        native,
        lambda ops: ops.linear(
            x, [ops.projection(ops.matrix([weight], number_format=number_format))]
        ),
    )
    torch.testing.assert_close(result, expected, rtol=1e-5, atol=0)


def test_an_outlier_costs_only_its_group_on_the_careful_scheme(native):
    x, weight = torch.randn(4, 2048), torch.randn(96, 2048)
    x[:, 7], weight[:, :64] = 3000, 0
    result, expected = on_both(
        native, lambda ops: ops.linear(x, [ops.projection(ops.matrix([weight]))])
    )
    assert row_error(result, expected) < allowed(native, number_format=NumberFormat.CAREFUL)


def test_a_constant_input_is_as_exact_as_any(native):
    x, weight = torch.ones(1, 768), torch.randn(256, 768)
    result, expected = on_both(
        native,
        lambda ops: ops.linear(
            x, [ops.projection(ops.matrix([weight], number_format=NumberFormat.FAST))]
        ),
    )
    assert row_error(result, expected) < allowed(native, number_format=NumberFormat.FAST)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ["none", "silu", "gelu", "gelu_tanh", "soft_cap"])
def test_activations_follow_the_bias_and_precede_the_residual(native, activation, gated):
    """With a zero matrix nothing is rounded, so the tolerance is that of floats."""
    extremes = torch.tensor([0.0, 1e-8, -1e-8, 100, -100, 1e4, -1e4, 1e12, -1e12])
    bias = torch.cat([torch.linspace(-12, 12, 190), extremes, torch.randn(199)])
    residual = torch.randn(3, 199 if gated else 398)

    def compute(ops):
        projection = ops.projection(ops.matrix([torch.zeros(398, 8)], gated=gated), bias=bias)
        return ops.linear(
            torch.ones(3, 8), [projection], activation=activation, cap=30.0, residual=residual
        )

    torch.testing.assert_close(*on_both(native, compute), rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("rows", "rank", "size"), [(1, 1, 1), (7, 16, 1e-7), (30, 70, 1e6)])
def test_the_low_rank_term_reads_the_unquantized_input(native, rows, rank, size, gated):
    x, down = torch.randn(rows, 100), torch.randn(2 * rank, 100) * size
    up = torch.block_diag(torch.randn(21, rank), torch.zeros(8, 0), torch.randn(45, rank)) / size

    def compute(ops):
        return ops.linear(
            x, [ops.projection(ops.matrix([torch.zeros(74, 100)], gated=gated), (down, up))]
        )

    assert row_error(*on_both(native, compute)) < 2e-3  # the factors are stored in 16 bits


class Variants:
    """Rows that differ in everything that a row may differ in."""

    def __init__(self, rows=41, inputs=200, outputs=150):
        self.x, self.residual = torch.randn(rows, inputs) * 3 + 1, torch.randn(rows, outputs // 2)
        self.slots = torch.randint(4, (rows,), dtype=torch.int32)
        self.weights = torch.randn(2, outputs, inputs) / inputs**0.5
        self.low_rank = torch.randn(9, inputs) / inputs**0.5, torch.randn(outputs, 9) / 3
        self.scale, self.bias = torch.rand(outputs) + 0.5, torch.randn(outputs)
        self.norms = torch.rand(4, 2, inputs) + 0.5

    def __call__(self, ops, number_format, rows=slice(None)):
        base, other = (
            ops.matrix([weight], gated=True, number_format=number_format) for weight in self.weights
        )
        projections = [
            ops.projection(base),
            ops.projection(base, self.low_rank),
            ops.projection(base, self.low_rank, self.scale, self.bias),
            ops.projection(other, bias=self.bias),
        ]
        norms = [ops.norm_weights(weight, bias, 1e-5, centred=True) for weight, bias in self.norms]
        return ops.linear(
            self.x[rows],
            projections,
            self.slots[rows],
            norms=norms,
            activation="silu",
            residual=self.residual[rows],
        )


@pytest.mark.parametrize("number_format", NumberFormat)
def test_each_row_takes_its_own_norm_matrix_term_scale_and_bias(native, number_format):
    variants = Variants()
    assert row_error(
        variants(native, number_format), variants(REFERENCE, number_format)
    ) < 3 * allowed(native, number_format)


@pytest.mark.parametrize("number_format", NumberFormat)
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_number_of_threads(native, number_format):
    variants = Variants()
    together = variants(native, number_format)
    threads = torch.get_num_threads()
    try:
        for size, team in (1, 1), (5, 3), (17, threads):
            torch.set_num_threads(team)
            apart = [
                variants(native, number_format, slice(first, first + size))
                for first in range(0, 41, size)
            ]
            assert torch.equal(torch.cat(apart), together)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("number_format", NumberFormat)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_stays_so_and_harms_no_other(native, number_format, poison):
    x, projection = (
        torch.randn(3, 100),
        native.projection(native.matrix([torch.randn(20, 100)], number_format=number_format)),
    )
    clean = native.linear(x, [projection])
    x[1, 70] = poison
    result = native.linear(x, [projection])
    assert not result[1].isfinite().any()
    assert torch.equal(result[::2], clean[::2])


def test_wrong_shapes_and_slots_are_refused(native):
    matrix = native.matrix([torch.randn(4, 8)])
    two = [native.projection(matrix), native.projection(matrix)]
    x = torch.randn(2, 8)
    for message, call in {
        "x must be 2 contiguous rows of 8": lambda: native.linear(torch.randn(2, 9), two[:1]),
        "contiguous": lambda: native.linear(torch.randn(8, 2).T, two[:1]),
        "residual must be": lambda: native.linear(x, two[:1], residual=torch.randn(1, 4)),
        "a slot for each row": lambda: native.linear(x, two),
        "slot is empty": lambda: native.linear(x, two, torch.tensor([0, -1], dtype=torch.int32)),
        "one value for each output": lambda: native.projection(matrix, bias=torch.randn(5)),
        "up must be": lambda: native.projection(matrix, (torch.randn(2, 8), torch.randn(4, 3))),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_a_capture_repeats_on_the_new_content_of_its_inputs(native):
    layers = [native.projection(native.matrix([torch.randn(32, 32) / 6])) for _ in range(5)]
    x = torch.randn(3, 32)

    def compute():
        y = x
        for layer in layers:
            y = native.linear(native.linear(y, [layer])[:, :], [layer], residual=y)
        return y

    replay = native.capture(compute)
    for rows in 3, 2, 3:
        assert torch.equal(replay(rows)[:rows], compute()[:rows])
        x.normal_()


def test_bfloat16_weights_are_packed_as_their_floats_are(native):
    weight, x = torch.randn(70, 150).bfloat16(), torch.randn(3, 150)
    narrow, wide = (
        native.projection(native.matrix([each[:30], each[30:]]))
        for each in (weight, weight.float())
    )
    assert torch.equal(native.linear(x, [narrow]), native.linear(x, [wide]))


def test_a_large_result_keeps_its_memory_while_a_view_of_it_lives(native):
    layer, x = native.projection(native.matrix([torch.randn(1024, 8)])), torch.randn(600, 8)
    view = native.linear(x, [layer]).chunk(2, dim=1)[1]
    expected = view.clone()
    native.linear(-x, [layer])
    assert torch.equal(view, expected)
