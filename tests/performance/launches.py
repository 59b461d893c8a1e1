"""Runs a performance scene on two ranks. The kernels files tell the cases apart by their number of rows."""

import subprocess
import sys
from pathlib import Path

from mc2_harness.cases.writer import write_workbook
from mc2_harness.results.store import load_run
from op_class.registry import operators

HERE = Path(__file__).parent
OP = "aclnnMatmulAllReduce"
K, N = 256, 64


def row(name, rows, **cells):
    shapes = {"input_tensor_shape": [[rows, K], [K, N]], "input_tensor_range": [(-1, 1)] * 2}
    return {"case_name": name, **shapes, "input_tensor_dtype": ["fp16"] * 2, **cells}


def launch(out, rows, *flags, env=None):
    """The finished process, and its records by case name."""
    workbook = out / f"{OP}.xlsx"
    write_workbook(workbook, {"Sheet1": rows}, operators()[OP])
    command = [sys.executable, HERE.parents[1] / "mc2_test.py", "--xlsx", workbook, "--out", out]
    done = subprocess.run([*command, "--world_size", "2", *flags], env=env, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stderr
    return done, {record.case_name: record for record in load_run(out).records}
