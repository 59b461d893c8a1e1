"""Workbooks in the established tool's columns, for the operators that its own manual leaves out."""

import pytest

from mc2_harness.cases.case import Case
from mc2_harness.engine.planned import parse, place
from op_class.registry import operators
from tests.operators.established_rows import NORM, ROWS, numbered, write
from tests.tool import launch

STEMS = {
    NORM: "mm_allreduce_ARN",
    "aclnnAlltoAllvQuantGroupedMatMul": "alltoallv_gmm",
    "aclnnQuantGroupedMatMulAlltoAllv": "gmm_alltoallv",
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("established")
    for op in ROWS:
        write(folder / "excel" / f"{op}.xlsx", numbered(op))
    return launch(
        folder, "--xlsx", "excel", "--sheet", "level0", "--scene", "one_hccl_npu", "--device", "cpu"
    )


@pytest.mark.slow
@pytest.mark.parametrize("op", ROWS)
def test_every_row_passes_into_the_established_file(run, op):
    rows = numbered(op)
    expected = [[row["case_name"], str(rank), "PASS"] for row in rows for rank in range(row["world_size"])]
    assert sorted(run.csv(f"{STEMS.get(op, op)}_result.csv")) == expected


@pytest.mark.slow
def test_no_column_is_left_unread(run):
    assert run.status == 0 and "warning" not in run.output


@pytest.mark.slow
def test_the_cells_choose_the_symbol_and_each_symbol_may_name_the_workbook(run):
    symbols = {run.records[row["case_name"]].symbol for row in numbered(NORM)}
    assert len(symbols) == 6
    assert {operators()[name] for name in symbols} == {operators()["aclnnMatmulAllReduceAddRmsNorm"]}
    assert len(symbols & set(operators())) == 1


def placed(op, number, **cells):
    return place(parse(operators()[op], Case.of(numbered(op)[number] | cells)), 4)


def test_an_established_column_is_another_name_for_ours():
    operator = placed("aclnnAlltoAllMatmul", 1, is_trans_b=1).operator
    assert (operator.x2.transposed, operator.all2all_out_flag) == (True, False)


@pytest.mark.parametrize(
    ("op", "number", "cells", "message"),
    [
        ("aclnnAlltoAllMatmul", 1, {"is_trans_b": 0}, "another name for is_trans_b, but they differ"),
        ("aclnnAlltoAllMatmul", 1, {"x2_transpose": "maybe"}, "(x2_transpose)"),
        ("aclnnMatmulAlltoAll", 0, {"output_dtype": "bf16"}, "the output has x1's dtype, fp16"),
        (NORM, 0, {"residual_shape": "[2,9,24]"}, "expected [B,S,24] with B*S=16"),
        (NORM, 0, {"input_tensor_shape": "[[16,64]]"}, "x2 is entry 2, but the list has 1"),
        (NORM, 2, {"gamma_dtype": "bf16"}, "expected fp16 with a dequant_scale of fp32"),
        ("aclnnBatchMatMulReduceScatterAlltoAll", 0, {"shard_type": 1}, "expected [2, 48] or [2, 1, 48]"),
        ("aclnnQuantMatmulAlltoAll", 0, {"x2_quant_mode": 6}, "MX needs mode 6 for both"),
        ("aclnnQuantMatmulAlltoAll", 2, {"group_size": 549764202624}, "MX needs (1, 1, 32)"),
        ("aclnnAlltoAllQuantMatmul", 2, {"x1_quant_dtype": 2}, "expected 35 (e5m2) or 36 (e4m3fn)"),
        ("aclnnAlltoAllQuantMatmul", 0, {"x1_scale_shape": "[32]"}, "expected [64]"),
        ("aclnnAlltoAllvQuantGroupedMatMul", 1, {"mmx_quant_mode": 1}, "gmm_x has mode 6"),
        ("aclnnQuantGroupedMatMulAlltoAllv", 0, {"output_tensor_dtype": "['fp16']"}, "entry 2 must be fp16"),
    ],
)
def test_a_bad_row_is_named(op, number, cells, message):
    assert message in placed(op, number, **cells).early_result.message
