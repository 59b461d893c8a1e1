"""Runs a performance scene on two ranks. The kernels files tell the cases apart by their number of rows."""

from pathlib import Path

from mc2_harness.cases.writer import write_workbook
from op_class.registry import operators
from tests.tool import launch

HERE = Path(__file__).parent
OP = "aclnnMatmulAllReduce"
K, N = 256, 64


def row(name, rows, **cells):
    shapes = {"input_tensor_shape": [[rows, K], [K, N]], "input_tensor_range": [(-1, 1)] * 2}
    return {"case_name": name, **shapes, "input_tensor_dtype": ["fp16"] * 2, **cells}


def sweep(out, rows, *flags, env=None):
    """The finished process, and its records by case name."""
    workbook = out / f"{OP}.xlsx"
    write_workbook(workbook, {"Sheet1": rows}, operators()[OP])
    done = launch(out, "--xlsx", workbook, "--world_size", 2, *flags, env=env)
    assert done.status in (0, 1)
    return done, done.records
