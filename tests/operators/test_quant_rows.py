"""How the quantised operators read their cells, and what they say about wrong ones."""

import pytest

from mc2_harness.cases.columns import ColumnError
from mc2_harness.op_interface.limits import Target
from mc2_harness.op_interface.objections import objections
from mc2_harness.op_interface.placement import validate
from mc2_harness.op_interface.points import filled
from mc2_harness.tensors.formats import PACKED_SCALE
from op_class.gather_scatter.v2_cases import MX, PER_BLOCK, PER_TENSOR, W8A8
from op_class.parts.modes import Mode
from op_class.registry import operators
from tests.operators.quant_rows import (
    BATCH,
    E4M3,
    E5M2,
    GATHER,
    NAMES,
    PLAIN_V2,
    SCATTER,
    SHARE,
    SUM,
    V1,
    V2,
    V3,
    V4,
    WEIGHT,
    operator_at,
)

SIZES = {"b": 2, "m": 6, "k": 256, "n": 32, "h": 1024}
GROUPED = Mode.of(dtype2="int8", group=32, offset=True, transposed=True)
PER_TILE = Mode.of(dtype=E4M3, out="fp16", per_tile=True, scale="fp32", form="channel", pertoken=True)


def checked(name, point, **cells):
    operator = operator_at(name, SIZES | point, **cells)
    validate(operator)
    return operator


def specs(operator):
    return {spec.name: spec for spec in operator.inputs(0)}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("size", [2, 257])
@pytest.mark.slow
def test_every_option_gives_a_legal_row_that_gives_it_back(name, size):
    op = operators()[name]
    sizes = {axis: size * limits.step(2) for axis, limits in op.sizes.items()}
    for option, value in ((option, value) for option, values in op.options.items() for value in values):
        point = filled(op, sizes | {option: value, "ranks": 2})
        back = checked(name, point).point()
        assert {each: back[each] for each in op.options} == {each: point[each] for each in op.options}
        assert op.cells(back) == op.cells(point)


@pytest.mark.parametrize(
    ("name", "point", "cells", "column", "message"),
    [
        (
            PLAIN_V2,
            {},
            {"x3_shape": [6, 31]},
            "x3_shape",
            "x3 is [6, 31], expected [6, 32], the output's shape",
        ),
        (PLAIN_V2, {}, {"x3_dtype": "bf16"}, "x3_dtype", "x3 is bf16, expected fp16, the output's dtype"),
        (PLAIN_V2, {}, {"x3_range": "wide"}, "x3_range", "x3 is in use: expected a range"),
        (V1, {}, {"dequant_scale_shape": None}, "dequant_scale_shape", "is in use: expected a shape"),
        (V1, {}, {"dequant_scale_dtype": "fp17"}, "dequant_scale_dtype", "is in use: expected a dtype"),
        (V1, {}, {"dequant_scale_shape": [32, 1]}, "dequant_scale_shape", "expected [32] or [1, 32] or [1]"),
        (V1, {}, {"is_dequant_scale": 0}, "is_dequant_scale", "need a dequant_scale"),
        (V1, {"bias": True}, {"input_tensor_dtype": ["int8"] * 3}, "input_tensor_dtype", "expected int32"),
        (
            V2,
            {"batch": 2},
            {"pertoken_scale_shape": [6]},
            "pertoken_scale_shape",
            "expected [12], one for each",
        ),
        (V2, {}, {"input_tensor_dtype": [E4M3] * 3}, "input_tensor_dtype", "x1 is fp8_e4m3fn, expected int8"),
        (V3, {}, {"commquant_scale2_dtype": "bf16"}, "commquant_scale2_dtype", "expected fp16"),
        (V3, {}, {"pertoken_scale_range": ("nan", "nan")}, None, "8-bit communication cannot carry"),
        (V4, {}, {"x3_dtype": None}, "x3_dtype", "the output's dtype, even without x3"),
        (
            V4,
            {},
            {"dequant_scale_dtype": "fp8_e8m0"},
            "dequant_scale_dtype",
            "Is quant_type meant to be mxfp?",
        ),
        (
            V4,
            {"mode": MX},
            {"group_size": 549764202624},
            "group_size",
            "MX needs (1, 1, 32), which is 4295032864",
        ),
        (V4, {"mode": MX}, {"dequant_scale_shape": [4, 32, 2]}, "dequant_scale_shape", "expected [32, 4, 2]"),
        (V4, {"mode": PER_TILE}, {"input_tensor_dtype": ["hif8"] * 3}, "input_tensor_dtype", "with per_tile"),
        (
            WEIGHT,
            {"mode": GROUPED},
            {"antiquant_scale_shape": [8, 32]},
            "antiquant_scale_shape",
            "is_trans_b swaps",
        ),
        (
            WEIGHT,
            {"mode": GROUPED},
            {"antiquant_offset_shape": [32]},
            "antiquant_offset_shape",
            "scale's shape",
        ),
        (
            WEIGHT,
            {"mode": GROUPED},
            {"antiquant_group_size": None},
            "antiquant_group_size",
            "is_group_size is on",
        ),
        (WEIGHT, {"n": 33}, {"quant_mode": "a16w4"}, "input_tensor_shape", "must be even, not 33"),
        (
            GATHER,
            {"mode": PER_BLOCK},
            {"x2scale_shape": [2, 1]},
            "x2scale_shape",
            "expected [1, 2] for blocks",
        ),
        (GATHER, {"mode": PER_BLOCK}, {"per_block_flag": 0}, "x1scale_shape", "Blocks need per_block_flag"),
        (GATHER, {"mode": PER_TENSOR}, {"outdtype": None}, "outdtype", "need an output dtype"),
        (GATHER, {"mode": MX}, {"input_tensor_dtype": [E4M3, "hif8"]}, "input_tensor_dtype", "x2 is hif8"),
        (SCATTER, {"m": 7}, {}, "input_tensor_shape", "M=7 does not divide by 2 ranks"),
        (
            BATCH,
            {},
            {"input_tensor_shape": [[2, 6, 256], [32, 256]]},
            "input_tensor_shape",
            "even with is_trans",
        ),
        (SUM, {}, {"scales_shape": [6, 16]}, "scales_shape", "expected [6, 8], one for 128 values"),
        (
            SUM,
            {},
            {"scales_dtype": "fp8_e8m0"},
            "input_tensor_dtype",
            "x is int8, expected fp8_e4m3fn or fp8_e5m2",
        ),
        (SUM, {}, {"reduce_op": "max"}, "reduce_op", "only sum, not max"),
        (SHARE, {"m": 3, "batch": 3}, {}, "input_tensor_shape", "M=9 does not divide by 2 ranks"),
    ],
)
def test_a_contradiction_names_its_column(name, point, cells, column, message):
    with pytest.raises(ColumnError) as raised:
        checked(name, point, **cells)
    assert raised.value.column == column and message in raised.value.message, str(raised.value)


@pytest.mark.parametrize("junk", [None, "None", "-", 0, "[]", "n/a", "[-1]"])
@pytest.mark.parametrize(
    ("name", "tensors", "others", "left"),
    [
        (V1, ["x3"], [], {"dequant_scale"}),
        (WEIGHT, ["x3", "antiquant_offset"], ["antiquant_group_size"], {"antiquant_scale"}),
        (GATHER, ["x1scale", "x2scale"], ["group_size"], set()),
        (BATCH, ["pertoken_scale"], [], {"dequant_scale"}),
    ],
)
def test_the_cells_of_what_is_switched_off_may_hold_anything(name, tensors, others, left, junk):
    columns = [f"{tensor}_{part}" for tensor in tensors for part in ("shape", "dtype", "range")]
    assert specs(checked(name, {}, **dict.fromkeys(columns + others, junk))).keys() == {"x1", "x2", *left}


def test_a_version_ignores_the_columns_of_later_ones():
    assert checked(V1, {}, is_pertoken=1, is_commquant=1, quant_type="mxfp").symbol("910B") == V1


@pytest.mark.parametrize("dtype", ["int64", "uint64", "torch.int64"])
def test_a_64_bit_scale_is_packed(dtype):
    assert specs(checked(V1, {}, dequant_scale_dtype=dtype))["dequant_scale"].format is PACKED_SCALE


@pytest.mark.parametrize(
    ("name", "cells", "output"),
    [
        (V2, {"dequant_scale_dtype": "fp32", "x3_dtype": "bf16"}, "fp16"),
        (V2, {"dequant_scale_dtype": "bf16"}, "bf16"),
        (V3, {"commquant_scale1_dtype": "bf16", "commquant_scale2_dtype": "bf16"}, "bf16"),
        (V4, {"x3_dtype": "fp32", "is_x3": 0}, "fp32"),
        (SCATTER, {"outdtype": None}, "fp16"),
    ],
)
def test_the_output_dtype(name, cells, output):
    assert checked(name, {}, **cells).output_format.name == output


def test_is_trans_b_cells_are_stored_shapes_and_is_trans_cells_are_logical():
    x = specs(checked(WEIGHT, {"mode": GROUPED}, antiquant_scale_shape=[32, 8]))
    assert (x["x2"].stored_shape, x["antiquant_scale"].shape) == ((32, 256), (8, 32))
    shapes = [[2, 6, 256], [256, 32], [32]]
    x2 = specs(checked(BATCH, {}, input_tensor_shape=shapes, is_trans=1, output_dtype="'torch.bfloat16'"))[
        "x2"
    ]
    assert (x2.shape, x2.stored_shape) == ((256, 32), (32, 256))


@pytest.mark.parametrize(
    ("cell", "shape"), [([6, 4, 2], (6, 8)), ([2, 6, 4, 2], (2, 6, 8)), ([12, 4, 2], (2, 6, 8))]
)
def test_mx_scales_of_a_batch_have_three_spellings(cell, shape):
    operator = checked(V4, {"mode": MX, "batch": 2}, pertoken_scale_shape=cell, pertoken_scale_range="unused")
    assert (operator.scaling.x1_scale.shape, operator.scaling.x1_scale.block) == (shape, (1, 32))


@pytest.mark.parametrize(
    ("name", "point", "cells", "warning"),
    [
        (V1, {}, {"dequant_scale_dtype": "fp32"}, "needs a pertoken_scale"),
        (V1, {"n": 65536}, {}, "needs is_trans_b"),
        (V4, {"mode": MX}, {"input_tensor_dtype": [E4M3, E5M2]}, "one dtype"),
        (V4, {"mode": PER_BLOCK}, {"is_bias": 1}, "cannot be used with a bias"),
        (V4, {}, {"input_tensor_dtype": ["int8"] * 2, "x3_dtype": "fp32"}, "whatever x3_dtype says"),
        (WEIGHT, {"mode": Mode.of(dtype2="int8", group=48)}, {}, "a multiple of 32, and less than K"),
        (
            WEIGHT,
            {"mode": Mode.of(dtype2="int4", form="channel", transposed=True), "nz": True},
            {},
            "no NZ layout",
        ),
        (WEIGHT, {}, {"quant_mode": "a16w4"}, "only with is_trans_b"),
        (GATHER, {"mode": PER_BLOCK}, {}, "M is a multiple of the block"),
        (SCATTER, {}, {"outdtype": "fp32"}, "the output has the same dtype"),
        (SCATTER, {"mode": W8A8}, {"x2scale_dtype": "int64"}, "packed x2scale, the output is fp16"),
        (SUM, {"h": 1088}, {}, "not a multiple of 128"),
    ],
)
def test_a_row_outside_the_documents_draws_one_warning(name, point, cells, warning):
    [found] = objections(checked(name, point, **cells), Target())
    assert warning in found
