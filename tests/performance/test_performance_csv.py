from datetime import datetime

import pytest

from mc2_harness.results.performance_csv import performance_rows
from op_class.registry import operators
from tests.performance.samples import record, steady_timing

CELLS = ["[[8, 4], [4, 2]]", "[(-1, 1), (-1, 1)]", "['fp16', 'fp16']"]
HEADER = (
    "op_name,case_name,input_tensor_shape,input_tensor_range,input_tensor_dtype,mc2_memory,golden_memory,"
    "memory_rate,mc2_prof,golden_prof,prof_rate,recordtime,avg_hccl,avg_matmul,mask_rate,result"
)


def rows(op="aclnnMatmulAllReduce", fused_us=200.0, cascade_us=300.0, **fields):
    defaults = {"communication_us": 175.0, "compute_us": 125.0, "input_cells": CELLS, "chip": "910D"}
    layout = operators()[op].performance_layout
    timing = steady_timing(fused_us, cascade_us, csv_layout=layout, **defaults | fields)
    return list(performance_rows(record(timing, op=op, finished=datetime(2030, 1, 2, 3, 4, 5)), ""))


def test_the_established_columns_are_in_their_places():
    both, fused, cascade = rows()
    assert both.file == "aclnnMatmulAllReduce_performance_result.csv"
    assert ",".join(both.header) == HEADER
    assert both.rows[0][:5] == ["aclnnMatmulAllReduce", "case1", *CELLS]
    assert both.rows[0][5:] == [3, 4, 0.75, 200, 300, 1.5, "2030-01-02 03:04:05", 175, 125, 0.8, "PASS"]
    assert (fused.file, fused.header) == ("mc2_aclnnMatmulAllReduce_pro_result.csv", ())
    assert fused.rows[0] == ["case1", 1, 3, 200]
    assert cascade.file == "hccl_mm_aclnnMatmulAllReduce_pro_result.csv"
    assert cascade.rows[0] == ["case1", 1, 175, 125, 4, 300]


@pytest.mark.parametrize(
    ("op", "chip", "widths"),
    [
        ("aclnnMatmulAllReduce", None, [16, 4, 6]),
        ("aclnnMatmulAllReduce", "910B", [12, 4, 4]),
        ("aclnnAlltoAllAllGatherBatchMatMul", "910C", [16, 4, 6]),
        ("aclnnQuantMatmulAllReduceV4", "910B", [12, 4, 6]),
        ("aclnnQuantAllReduce", "910D", [16, 4, 4]),
    ],
)
def test_columns_follow_operator_and_chip(op, chip, widths):
    assert [len(row.rows[0]) for row in rows(op, chip=chip)] == widths


def test_a_sheet_without_the_input_columns_drops_them():
    assert rows(input_cells=[])[0].header[:3] == ["op_name", "case_name", "mc2_memory"]


@pytest.mark.parametrize(
    ("op", "cascade_us", "hidden_us", "result"),
    [
        ("aclnnMatmulAllReduce", 300, 87, "FAIL"),
        ("aclnnMatmulAllReduce", 300, 88, "PASS"),
        ("aclnnAlltoAllAllGatherBatchMatMul", 2000, 20, "PASS"),
        ("aclnnAlltoAllAllGatherBatchMatMul", 2001, 20, "FAIL"),
        ("aclnnQuantReduceScatter", 300, 88, ""),
    ],
)
def test_mask_rate_advice(op, cascade_us, hidden_us, result):
    assert rows(op, cascade_us - hidden_us, cascade_us)[0].rows[0][-1] == result


def test_a_wrong_result_earns_no_speed_up():
    cells = rows(valid=False)[0].rows[0]
    assert (cells[10], cells[-2:]) == ("nan", ["nan", "INVALID"])


def test_no_timing_no_rows():
    assert not list(performance_rows(record(None), ""))
