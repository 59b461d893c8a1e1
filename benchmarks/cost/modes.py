"""One row of a common shape for each quantised or routed mode of the shipped operators."""

from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path
from typing import NamedTuple

from mc2_harness.cases.writer import write_workbook
from mc2_harness.op_interface.loading import load_operators
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.points import Cells, cells_of, legal
from mc2_harness.op_interface.space import Point
from mc2_harness.tensors.specs import Role

RANKS = 2
PLAIN = "aclnnMatmulAllReduce"
# The options that choose an operator's number formats.
_MODE_OPTIONS = ("mode", "kind")


class Row(NamedTuple):
    op: type[Operator]
    mode: str
    cells: Cells
    weight_elements: int


def row(name: str, mode: str, point: Point) -> Row:
    op = load_operators(())[name]
    cells = {"case_name": mode, **cells_of(op, {"ranks": RANKS, **point})}
    case = legal(op, cells, RANKS)
    assert case is not None, f"{name} does not take {cells}"
    return Row(op, mode, cells, sum(prod(each.shape) for each in case.inputs(0) if each.role is Role.RIGHT))


def mode_rows(m: int, k: int, n: int) -> Iterator[Row]:
    """A routed operator has two experts on a rank, whose weights together have about this size."""
    for name, op in load_operators(()).items():
        option = next((each for each in _MODE_OPTIONS if each in op.options), None)
        if "intermediate" in op.sizes:
            sizes = {"m": m // 2, "e": 2, "top_k": 2, "hidden": k, "intermediate": max(n // 8, 256)}
        elif "n" in op.sizes and (option or "routing" in op.options):
            sizes = {"m": m, "k": k, "n": n} | ({"e": 2, "n": n // 2} if "e" in op.sizes else {})
        else:
            continue
        for mode in op.options[option] if option else ["bf16"]:
            yield row(name, mode, sizes | {option or "dtype": mode})


def write_workbooks(folder: Path, rows: Sequence[Row]) -> None:
    for op in dict.fromkeys(each.op for each in rows):
        cases = [each.cells for each in rows if each.op is op]
        write_workbook(folder / f"{op.name}.xlsx", {"Sheet1": cases}, op)
