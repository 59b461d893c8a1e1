"""`mc2-test check` on 10,000 generated rows, against openpyxl reading the same file. Target: under 2."""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import openpyxl

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from mc2_harness.cases.writer import write_workbook
from mc2_harness.op_interface.operator import load_operators
from mc2_harness.tools.check import check_workbook
from mc2_harness.tools.generate import Scope, generate

ROWS = 10_000


def seconds(job: Callable[[], object]) -> float:
    start = time.process_time()
    job()
    return time.process_time() - start


def read(path: Path) -> None:
    book = openpyxl.load_workbook(path, read_only=True)
    assert len(list(book.worksheets[0].values)) == ROWS + 1
    book.close()


def main(name: str = "aclnnMatmulAllReduce") -> None:
    operators = load_operators("op_class")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{name}.xlsx")
        write_workbook(path, {"Sheet1": generate(operators[name], ROWS, Scope())}, operators[name])

        def check() -> None:
            found = check_workbook(path, operators, Scope())
            assert (found.cases, found.errors) == (ROWS, [])

        pairs = [(seconds(check), seconds(lambda: read(path))) for _ in range(3)]
    ours, theirs = map(min, zip(*pairs, strict=True))
    print(f"check, {ROWS:,} rows of {name}: {ours:.2f} s; openpyxl {theirs:.2f} s; ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
