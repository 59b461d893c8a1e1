from dataclasses import replace

import pytest
import torch

from mc2_harness.tensors.data_kinds import draw_inputs
from mc2_harness.tensors.formats import BF16, E2M1, E4M3, E8M0, FORMATS, FP16, FP32, INT4, INT8, INT32
from mc2_harness.tensors.products import Headroom
from mc2_harness.tensors.random_inputs import Seeds, random_inputs
from mc2_harness.tensors.specs import Role, TensorSpec

KINDS = ("normal", "outliers", "edges")
M, K, N = 33, 296, 72
NARROW = [each for each in FORMATS.values() if each.bits <= 8 and each is not E8M0]
ROW_SCALE = TensorSpec("rows", Role.SCALE, (M,), FP32)
COLUMN_SCALE = TensorSpec("columns", Role.SCALE, (N,), FP32, weight=True)
BIAS = TensorSpec("bias", Role.ADDEND, (N,), FP16, weight=True)


def operands(left, right=None, m=M):
    return [
        TensorSpec("x1", Role.LEFT, (m, K), left),
        TensorSpec("x2", Role.RIGHT, (K, N), right or left, transposed=True, weight=True),
    ]


def draw(kind, specs, seed=0, rank=0, ranks=1, largest=FP16.largest, weight_same=False, **more):
    headroom = Headroom(ranks, largest, {"x1": "", "x2": ""}, **more)
    drawn = draw_inputs(
        kind, {spec.name: spec for spec in specs}, Seeds(seed, 0, rank, weight_same), headroom
    )
    for spec in specs:
        assert (drawn[spec.name].shape, drawn[spec.name].dtype) == (spec.shape, spec.format.host)
    return {name: values.double() for name, values in drawn.items()}


def finite(values):
    return values[values.isfinite()]


@pytest.mark.parametrize(
    ("number_format", "stated", "first", "last"),
    [
        (INT8, (-128, 128), -128, 127),
        (INT4, (-9, 8), -8, 7),
        (INT32, (-1, 1), -1, 1),
        (INT8, (2.5, 5.5), 3, 5),
    ],
)
def test_an_integer_range_gives_each_of_its_values_equally_often(number_format, stated, first, last):
    spec = TensorSpec("x", Role.DATA, (300, 300), number_format, stated)
    values, counts = random_inputs({"x": spec}, Seeds(1, 0, 0))["x"].unique(return_counts=True)
    assert values.tolist() == list(range(first, last + 1))
    assert counts.max() < 1.5 * counts.min()


def test_uniform_floats_are_those_of_the_first_release():
    spec = TensorSpec("x1", Role.LEFT, (1, 3), FP16)
    assert random_inputs({"x1": spec}, Seeds(7, 0, 1))["x1"].tolist() == [
        [0.261474609375, -0.417236328125, 0.6669921875]
    ]


@pytest.mark.parametrize("number_format", NARROW, ids=lambda each: each.name)
def test_edges_hold_every_finite_code(number_format):
    drawn = draw("edges", [*operands(number_format), ROW_SCALE, COLUMN_SCALE])
    every = number_format.decode(torch.arange(256).to(torch.uint8).view(number_format.stored)).double()
    for name in ("x1", "x2"):
        assert set(finite(drawn[name]).tolist()) == set(finite(every).tolist())


@pytest.mark.parametrize("number_format", [FP16, BF16, FP32], ids=lambda each: each.name)
def test_edges_fill_a_wide_dtype_and_have_subnormals_and_zero_lines(number_format):
    drawn = draw("edges", operands(number_format), carries_nan=False)
    for lines in (drawn["x1"].abs(), drawn["x2"].abs().T):
        assert lines.max() > 0.99 * number_format.largest
        assert 0 < lines[lines > 0].min() < torch.finfo(number_format.host).tiny
        assert (lines == 0).all(1).any()
    assert (drawn["x1"].abs() @ drawn["x2"].abs()).max() < FP16.largest


def test_flushing_changes_the_result_in_fp16_and_not_in_bf16():
    for number_format, changes in ((FP16, True), (BF16, False)):
        x1, x2 = draw("edges", operands(number_format), carries_nan=False).values()
        flushed = x2 * (x2.abs() >= torch.finfo(number_format.host).tiny)
        assert torch.allclose(x1 @ x2, x1 @ flushed, rtol=1e-6, atol=0) != changes


def test_mx_scales_span_their_range_on_both_sides():
    first = TensorSpec("rows", Role.SCALE, (M, 10), E8M0, applies_to="x1", block=(1, 32))
    second = TensorSpec("columns", Role.SCALE, (10, N), E8M0, transposed=True, applies_to="x2", block=(32, 1))
    drawn = [draw("edges", [*operands(E2M1), first, second], seed) for seed in range(4)]
    for name in ("rows", "columns"):
        scales = torch.cat([finite(each[name]) for each in drawn])
        assert scales.min() == 2.0**-127 and 2.0**120 < scales.max() < FP32.largest / E2M1.largest


def test_scales_have_both_signs_and_reach_far_both_ways():
    specs = [*operands(INT8), ROW_SCALE, COLUMN_SCALE]
    scales = torch.cat([finite(draw("edges", specs, seed)["columns"]) for seed in range(20)])
    assert scales.min() < -(2.0**60) and scales.max() > 2.0**60
    assert 0 in scales and scales[scales != 0].abs().min() < 2.0**-80


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("number_format", [INT8, INT4, E4M3], ids=lambda each: each.name)
def test_quantised_operands_fill_their_dtype_and_their_product_fits_fp16(kind, number_format):
    for seed in range(5):
        x = draw(kind, [*operands(number_format), ROW_SCALE, COLUMN_SCALE], seed, carries_nan=False)
        assert min(x["x1"].max(), x["x2"].max()) == number_format.largest
        assert 0.01 < (x["x1"] @ x["x2"] * x["rows"][:, None] * x["columns"]).abs().max() < FP16.largest


def test_outliers_pass_the_limit_of_fp16_only_where_the_result_can():
    for number_format in (FP16, BF16):
        x = draw("outliers", operands(number_format), largest=number_format.largest)
        peak = (x["x1"] @ x["x2"]).abs().max()
        assert 1000 < peak < number_format.largest and (peak > FP16.largest) == (number_format is BF16)


def test_each_input_has_a_nan_on_one_rank_and_most_of_the_result_has_none():
    specs = [*operands(E4M3), ROW_SCALE, COLUMN_SCALE, BIAS]
    by_rank = [draw("edges", specs, rank=rank, ranks=4) for rank in range(4)]
    assert [sum(int(x[spec.name].isnan().sum()) for x in by_rank) for spec in specs] == [1] * len(specs)
    total = sum((x["x1"] @ x["x2"] + x["bias"]) * x["rows"][:, None] * x["columns"] for x in by_rank)
    assert 0 < total.isnan().double().mean() < 0.25


def test_no_nan_goes_where_it_would_hide_the_result():
    def with_nan(specs, **headroom):
        return [name for name, values in draw("edges", specs, **headroom).items() if values.isnan().any()]

    assert with_nan([*operands(FP16, m=1), BIAS]) == ["x2", "bias"]
    assert with_nan([*operands(FP16), BIAS], linear=False) == ["x1"]
    assert with_nan([*operands(FP16), BIAS], carries_nan=False) == []


@pytest.mark.parametrize("kind", KINDS)
def test_equal_weights_stay_equal_and_a_stated_infinity_holds(kind):
    x1, x2 = operands(FP16)
    specs = [replace(x1, range=(torch.inf, torch.inf)), x2, BIAS]
    first, second = (draw(kind, specs, rank=rank, ranks=2, weight_same=True) for rank in (0, 1))
    same = [name for name in first if torch.equal(first[name].nan_to_num(), second[name].nan_to_num())]
    assert same == ["x2", "bias"] and first["x1"].isposinf().any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("m", "k", "n"), [(0, 8, 8), (8, 0, 8), (8, 8, 0), (1, 1, 1)])
def test_empty_and_tiny_inputs_can_be_drawn(kind, m, k, n):
    for number_format in (BF16, INT8):
        shapes = {"x1": (m, k), "x2": (k, n), "rows": (m,), "bias": (n,)}
        specs = [
            replace(spec, shape=shapes[spec.name]) for spec in (*operands(number_format), ROW_SCALE, BIAS)
        ]
        assert list(draw(kind, specs)) == list(shapes)
