"""The quantised operators through the real torch_npu: which symbol runs, with what, and that it passes."""

import pytest

from op_class.gather_scatter.v2_cases import MX, PER_BLOCK, PER_TENSOR, W8A8
from op_class.parts.modes import Mode
from tests.npu.sweeps import row, sweep, tensor
from tests.operators.quant_rows import (
    BATCH,
    E4M3,
    GATHER,
    PLAIN_V2,
    SCATTER,
    SHARE,
    SUM,
    V1,
    V2,
    V3,
    V4,
    WEIGHT,
)
from tests.operators.routing_rows import FETCH, GROUPED
from tests.standin.machine import StandIn

pytestmark = pytest.mark.slow

SIZES = {"b": 2, "m": 6, "k": 256, "n": 64, "h": 1024}
# Gathered per-block scales line up only with these.
WHOLE_BLOCKS = {"m": 128}
INT8 = {"dtype": "int8", "scale": "fp32", "form": "channel", "pertoken": True}
FP8 = INT8 | {"dtype": E4M3, "out": "bf16"}
FP4 = Mode.of(dtype="fp4_e2m1", out="fp16", blocking="mx", transposed=True)
W4 = Mode.of(dtype2="int4", group=32, offset=True, transposed=True)
N = tensor("float32", 64)
MX_SCALES = {
    "x1_scale": tensor("float8_e8m0", 6, 4, 2),
    "x2_scale": tensor("float8_e8m0", 4, 64, 2) | {"strides": [2, 8, 1]},
    "group_size": 4295032864,
}
BLOCK_SCALES = {"x2_scale": tensor("float32", 2, 1, transposed=True), "group_size": 549764202624}

# The chips, the operator, its options, the symbol that they reach, and some of its arguments.
CALLS = {
    "x3": ("B D", PLAIN_V2, {}, PLAIN_V2, {"x3": tensor("float16", 6, 64), "bias": None}),
    "no_x3": ("B D", PLAIN_V2, {"x3": False}, "aclnnMatmulAllReduce", {}),
    "packed": ("B D", V1, {"bias": True}, V1, {"x2_scale": tensor("int64", 64), "bias": tensor("int32", 64)}),
    "tokens": ("B D", V2, {"batch": 2}, V2, {"x1_scale": tensor("float32", 12), "x2_scale": N, "x3": None}),
    "int8_wire": ("B D", V3, {}, V3, {"comm_scale_1": tensor("float16", 64), "y": tensor("float16", 6, 64)}),
    "v4_int8": ("B D", V4, {"mode": Mode.of(**INT8)}, V2, {"x2_scale": N}),
    "v4_fp8": ("D", V4, {"mode": Mode.of(**FP8)}, V4, {"y": tensor("bfloat16", 6, 64), "comm_quant_mode": 0}),
    "fp8_wire": (
        "D",
        V4,
        {"mode": Mode.of(**FP8, per_tile=True)},
        V4,
        {"comm_quant_mode": 1, "group_size": 0},
    ),
    "v4_blocks": ("D", V4, {"mode": PER_BLOCK}, V4, BLOCK_SCALES),
    "v4_fp4": ("D", V4, {"mode": FP4}, V4, MX_SCALES | {"x1": tensor("float4_e2m1", 6, 256)}),
    "w8": ("B D", WEIGHT, {}, WEIGHT, {"antiquant_scale": tensor("float16", 64), "antiquant_group_size": 0}),
    "w4": (
        "D",
        WEIGHT,
        {"mode": W4},
        WEIGHT,
        {
            "x2": tensor("int4", 256, 64, transposed=True),
            "antiquant_offset": tensor("float16", 8, 64, transposed=True),
            "antiquant_group_size": 32,
        },
    ),
    **{
        f"{op}_{name}": (
            chips,
            op,
            {"mode": mode} | (WHOLE_BLOCKS if mode is PER_BLOCK else {}),
            op,
            arguments,
        )
        for op in (GATHER, SCATTER)
        for name, chips, mode, arguments in (
            ("aiv", "B", Mode.of(dtype="fp16"), {"comm_mode": "aiv", "x2_scale": None, "block_size": 0}),
            (
                "w8a8",
                "B",
                W8A8,
                {"x1_scale": tensor("float32", 6, 1), "x2_scale": tensor("float32", 1, 64)},
            ),
            ("tensor", "D", PER_TENSOR, {"x1_scale": tensor("float32", 1), "bias": N, "group_size": 0}),
            ("blocks", "D", PER_BLOCK, BLOCK_SCALES),
            ("mx", "D", MX, MX_SCALES),
        )
    },
}

PACKAGE_CALLS = {
    "sum_int8": (SUM, {"out": "bf16"}, {"x": tensor("int8", 6, 1024), "y": tensor("bfloat16", 6, 1024)}),
    "sum_hif8": (
        SUM,
        {"mode": Mode.of(dtype="hif8"), "out": "fp32"},
        {"x": tensor("hifloat8", 6, 1024), "y": tensor("float32", 6, 1024)},
    ),
    "share_mx": (
        SHARE,
        {"mode": Mode.of(dtype=E4M3, mx=True), "batch": 2},
        {"scales": tensor("float8_e8m0", 2, 6, 16, 2), "y": tensor("float16", 6, 1024)},
    ),
}
CALLS |= {name: ("D", op, point, op, arguments) for name, (op, point, arguments) in PACKAGE_CALLS.items()}
UNBOUND = [
    row(SUM, "sum", **SIZES),
    row(BATCH, "batch", **SIZES),
    row(GROUPED, "grouped", **SIZES, groups=2),
    row(FETCH, "fetch", entries=9, hidden=128, tokens=7),
]


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    def on(chip, *more):
        standin = StandIn(tmp_path_factory.mktemp(chip), chip, packages=chip == "910D")
        rows = [row(op, name, **SIZES | point) for name, (_, op, point, *_) in calls_on(chip).items()]
        return sweep(standin, [*rows, *more])

    return {
        "910B": on("910B", row(WEIGHT, "w4_on_910b", **SIZES, mode=W4), *UNBOUND),
        "910D": on("910D", row(WEIGHT, "w4_along_n", {"quant_mode": "a16w4"}, **SIZES)),
    }


def calls_on(chip):
    return {name: call for name, call in CALLS.items() if chip[-1] in call[0]}


@pytest.mark.parametrize(("chip", "name"), [(c, name) for c in ("910B", "910D") for name in calls_on(c)])
def test_the_arguments_reach_their_symbol(swept, chip, name):
    *_, symbol, arguments = CALLS[name]
    swept[chip].assert_passed_through(name, symbol, **arguments)
    assert any("not exact" in note for note in swept[chip].record(name).notes) == (name == "fp8_wire")


@pytest.mark.parametrize(
    ("name", "symbols"),
    [
        ("tokens", ["aclnnQuantMatmulV5", "HcclAllReduce"]),
        ("int8_wire", ["aclnnQuantMatmulV5", "HcclAlltoAll", "HcclAllGather"]),
        ("w4", ["aclnnWeightQuantBatchMatmulV2", "HcclAllReduce"]),
        (f"{SCATTER}_tensor", ["aclnnTransQuantParamV3", "aclnnQuantMatmulV5", "HcclReduceScatter"]),
    ],
)
def test_the_cascade_uses_the_real_small_operators(swept, name, symbols):
    # torch_npu queues collectives, so their place in the log varies.
    assert sorted(call["symbol"] for call in swept["910D"].calls(name, *symbols)) == sorted(symbols)


@pytest.mark.parametrize(("chip", "name"), [("910B", "w4_on_910b"), ("910D", "w4_along_n")])
def test_what_only_a_direct_call_reaches_is_skipped(swept, chip, name):
    record = swept[chip].record(name)
    assert record.status == "SKIP" and "torch_npu takes" in record.message, record


@pytest.mark.parametrize(
    ("name", "package"),
    [
        ("sum", "cann_ops_transformer"),
        ("fetch", "cann_ops_transformer"),
        ("grouped", "mindspeed"),
        ("batch", "torch_npu"),
    ],
)
def test_an_unbound_operator_is_skipped_for_its_package(swept, name, package):
    record = swept["910B"].record(name)
    assert record.status == "SKIP" and f"needs the package {package}" in record.message
