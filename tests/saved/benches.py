"""A folder with workbooks, in which scenes run one after another."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from mc2_harness.cases.writer import write_workbook
from mc2_harness.op_interface.points import example_cells
from mc2_harness.op_interface.space import Example
from mc2_harness.results.store import load_run
from op_class.registry import operators
from tests.sweeps.runs import sweep

ROOT = Path(__file__).parents[2]
ALL_REDUCE, GATHER = "aclnnMatmulAllReduce", "aclnnAllGatherMatmul"


def case(name, op=ALL_REDUCE, cells=None, **point):
    example = Example(name, {"m": 16, "k": 256, "n": 24} | point, cells)
    return op, example_cells(operators()[op], example) | {"case_name": name}


class Bench:
    def __init__(self, folder, cases, programs=None, ranks=2, environment=None):
        self.folder, self.ranks, self._on_standin = folder, ranks, bool(environment)
        self.environment = {**(environment or os.environ), "MC2_CPP_BIN": str(programs)}
        self.write(cases)

    def write(self, cases):
        for op in dict(cases):
            rows = [cells for each, cells in cases if each == op]
            write_workbook(self.folder / "books" / f"{op}.xlsx", {"Sheet1": rows}, operators()[op])

    def python(self, script, *words):
        command = [sys.executable, ROOT / script, *map(str, words)]
        return subprocess.run(
            command, cwd=self.folder, env=self.environment, capture_output=True, text=True, timeout=600
        )

    def run(self, scene, *flags):
        """Each case's record, by name."""
        words = ["--xlsx", "books", "--world_size", self.ranks, "--scene", scene, *flags]
        if self._on_standin:  # whose variables must be set before Python starts
            done = self.python("mc2_test.py", *words)
            assert done.returncode in (0, 1) and "Traceback" not in done.stderr, done.stderr
        else:
            assert sweep(self.folder, *words, **self.environment).status in (0, 1)
        return {record.case_name: record for record in load_run("latest", self.folder).records}

    def file(self, name, path=""):
        return self.folder / "bin_path" / name / path

    def change(self, name, path, by=3, dtype="float16"):
        """Changes one element of a file."""
        values = np.fromfile(self.file(name, path), dtype)
        values[len(values) // 2] += by
        values.tofile(self.file(name, path))

    def cut(self, name, path):
        self.file(name, path).write_bytes(self.file(name, path).read_bytes()[:-4])

    def snapshot(self):
        return {path: path.stat().st_mtime_ns for path in (self.folder / "bin_path").rglob("*")}


def not_passed(records):
    return {
        name: f"{each.status.value} {each.message}" for name, each in records.items() if each.status != "PASS"
    }
