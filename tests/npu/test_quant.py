"""The quantised operators through the real torch_npu: which symbol runs, with what, and that it passes."""

import os

import pytest

from mc2_harness.op_interface.limits import Target
from mc2_harness.op_interface.objections import of_chip
from op_class.gather_scatter.v2_cases import MX, PER_BLOCK, PER_TENSOR, W8A8
from op_class.parts.modes import Mode
from op_class.registry import operators
from tests.npu.sweeps import row, sweep, tensor
from tests.operators.quant_rows import (
    BATCH,
    E4M3,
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
from tests.standin.machine import StandIn

pytestmark = pytest.mark.slow

SIZES = {"b": 2, "m": 6, "k": 256, "n": 64, "h": 1024}
# Gathered per-block scales line up only with these.
WHOLE_BLOCKS = {"m": 128}
BOUND = [name for name in NAMES if name not in (BATCH, SUM, SHARE)]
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
            ("aiv", "B C", Mode.of(dtype="fp16"), {"comm_mode": "aiv", "x2_scale": None, "block_size": 0}),
            (
                "w8a8",
                "B C",
                W8A8,
                {"x1_scale": tensor("float32", 6, 1), "x2_scale": tensor("float32", 1, 64)},
            ),
            ("tensor", "D", PER_TENSOR, {"x1_scale": tensor("float32", 1), "bias": N, "group_size": 0}),
            ("blocks", "D", PER_BLOCK, BLOCK_SCALES),
            ("mx", "D", MX, MX_SCALES),
        )
    },
}

# Stands for the package: it has the documented signatures, and notes the keywords that it is given.
MOCK_PACKAGE = """
import json, os, torch, torch.distributed as dist
from mc2_harness import process_group
from mc2_harness.tensors.formats import format_named_by

def summed(x, scales, hcom, world_size, *, reduce_op="sum", output_dtype=15, x_dtype=None, scales_dtype=None):
    assert process_group(hcom) is not dist.group.WORLD and world_size == 2
    x = format_named_by(x_dtype or x.dtype).decode(x.cpu())
    scales = format_named_by(scales_dtype or scales.dtype).decode(scales.cpu())
    scales = scales.flatten(x.ndim - 1).float()
    total = (x * scales.repeat_interleave(x.shape[-1] // scales.shape[-1], -1)).npu()
    dist.all_reduce(total, group=process_group(hcom))
    return total.to({5: torch.float16, 6: torch.float32, 15: torch.bfloat16}[output_dtype])

def quant_all_reduce(x, scales, hcom, world_size, **keywords):
    with open(f"keywords{os.environ['RANK']}", "a") as notes:
        print(json.dumps(keywords), file=notes)
    return summed(x, scales, hcom, world_size, **keywords)

def quant_reduce_scatter(x, scales, hcom, world_size, **keywords):
    total = summed(x, scales, hcom, world_size, **keywords)
    return total.flatten(0, -2).chunk(world_size)[dist.get_rank()].clone()
"""
UNBOUND = [
    row(SUM, "sum_int8", **SIZES, out="bf16"),
    row(SUM, "sum_hif8", **SIZES, mode=Mode.of(dtype="hif8"), out="fp32"),
    row(SUM, "sum_mx", **SIZES, mode=Mode.of(dtype=E4M3, mx=True), batch=2),
    row(SHARE, "share", **SIZES, mode=Mode.of(dtype="hif8"), batch=3),
    row(BATCH, "batch", **SIZES),
]


def modes_on(chip):
    """Each declared mode that the chip has, with every other option changing from one to the next."""
    for name in BOUND:
        options = operators()[name].options
        for index in range(max(map(len, options.values()))):
            point = SIZES | {option: values[index % len(values)] for option, values in options.items()}
            point |= WHOLE_BLOCKS if "per_block" in point.get("mode", "") else {}
            operator = operator_at(name, point)
            if not any(of_chip(operator, Target(chip), any_ranks=True)) and "e1m2" not in point.get(
                "mode", ""
            ):
                yield f"{name}_{index}", name, point, operator.symbol(chip) or name


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    def on(chip):
        standin = StandIn(tmp_path_factory.mktemp(chip), chip)
        rows = [row(op, name, **SIZES | point) for name, (_, op, point, *_) in calls_on(chip).items()]
        rows += [row(op, name, **point) for name, op, point, _ in modes_on(chip)]
        environment = standin.environment()
        if chip == "910D":
            package = standin.folder / "site" / "cann_ops_transformer"
            package.mkdir(parents=True)
            (package / "ops.py").write_text(MOCK_PACKAGE)
            environment["PYTHONPATH"] += f"{os.pathsep}{package.parent}"
            rows.append(row(WEIGHT, "w4_along_n", {"quant_mode": "a16w4"}, **SIZES))
        if chip == "910B":
            rows.append(row(WEIGHT, "w4_on_910b", **SIZES, mode=W4))
        return sweep(standin, rows + UNBOUND, environment=environment)

    return {chip: on(chip) for chip in ("910B", "910C", "910D")}


def calls_on(chip):
    return {name: call for name, call in CALLS.items() if chip[-1] in call[0]}


@pytest.mark.parametrize(
    ("chip", "name"), [(c, name) for c in ("910B", "910C", "910D") for name in calls_on(c)]
)
def test_the_arguments_reach_their_symbol(swept, chip, name):
    *_, symbol, arguments = CALLS[name]
    swept[chip].assert_passed_through(name, symbol, **arguments)


@pytest.mark.parametrize("chip", ["910B", "910C", "910D"])
def test_every_mode_of_the_chip_passes_exactly_through_the_symbol_on_record(swept, chip):
    modes = list(modes_on(chip))
    assert {op for _, op, *_ in modes} == {op for op in BOUND if chip in operators()[op].chips}
    for name, _, point, symbol in modes:
        swept[chip].assert_passed_through(name, symbol)
        inexact = any("not exact" in note for note in swept[chip].record(name).notes)
        assert inexact == ("per_tile" in point.get("mode", "")), name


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
    [("sum_int8", "cann_ops_transformer"), ("share", "cann_ops_transformer"), ("batch", "torch_npu")],
)
def test_an_unbound_operator_is_skipped_for_its_package(swept, name, package):
    record = swept["910B"].record(name)
    assert record.status == "SKIP" and f"needs the package {package}" in record.message


def test_the_package_is_called_on_a_communicator_of_its_own(swept):
    on_910d = swept["910D"]
    records = [on_910d.record(name) for name in ("sum_int8", "sum_hif8", "sum_mx", "share")]
    assert [record.status for record in records] == ["PASS"] * 4, records
    keywords = (on_910d.standin.folder / "keywords1").read_text().splitlines()
    assert list(dict.fromkeys(keywords)) == [
        "{}",
        '{"x_dtype": 290, "output_dtype": 6}',
        '{"scales_dtype": 293, "output_dtype": 5}',
    ]
