"""A folder with workbooks, in which scenes run one after another."""

import numpy as np

from mc2_harness.cases.writer import write_workbook
from mc2_harness.op_interface.points import example_cells
from mc2_harness.op_interface.space import Example
from op_class.registry import operators
from tests.tool import ROOT, launch

ALL_REDUCE, GATHER = "aclnnMatmulAllReduce", "aclnnAllGatherMatmul"


def case(name, op=ALL_REDUCE, cells=None, **point):
    example = Example(name, {"m": 16, "k": 256, "n": 24} | point, cells)
    return op, example_cells(operators()[op], example) | {"case_name": name}


class Bench:
    def __init__(self, folder, cases, programs=None, ranks=2, environment=None):
        self.folder, self.ranks = folder, ranks
        self.environment, self._programs = environment, str(programs)
        self.write(cases)

    def write(self, cases):
        for op in dict(cases):
            rows = [cells for each, cells in cases if each == op]
            write_workbook(self.folder / "books" / f"{op}.xlsx", {"Sheet1": rows}, operators()[op])

    def python(self, script, *words):
        return launch(
            self.folder, *words, program=ROOT / script, env=self.environment, MC2_CPP_BIN=self._programs
        )

    def run(self, scene, *flags):
        """Each case's record, by name."""
        words = ["--xlsx", "books", "--world_size", self.ranks, "--scene", scene, *flags]
        done = launch(self.folder, *words, env=self.environment, MC2_CPP_BIN=self._programs)
        assert done.status in (0, 1)
        return done.records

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
