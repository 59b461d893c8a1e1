"""Runs the whole tool over the stand-in, many cases a launch, and tells what each case called."""

from bisect import bisect
from dataclasses import dataclass
from functools import cache, cached_property
from operator import itemgetter

from mc2_harness.cases.writer import write_workbook
from op_class.registry import operators
from tests.standin.machine import StandIn
from tests.tool import Launch, launch


def row(op, name, cells=None, **point):
    """A case for `sweep`. Options that the point leaves out take their plainest value."""
    operator = operators()[op]
    plainest = {option: values[0] for option, values in operator.options.items()}
    return op, {"case_name": name, **operator.cells(plainest | point), **(cells or {})}


def tensor(dtype, *shape, transposed=False, layout="ND"):
    """A dense tensor, or the view of one with its last two axes swapped, as the call log shows it."""
    order = list(range(len(shape)))
    if transposed:
        order[-2:] = order[-1], order[-2]
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return {"dtype": dtype, "shape": list(shape), "strides": strides, "format": layout}


@dataclass
class Swept:
    standin: StandIn
    process: Launch

    @cached_property
    def run(self):
        assert (self.standin.folder / "out" / "runs").exists(), self.process.stderr
        return self.process.run

    def record(self, name):
        [record] = [record for record in self.run.records if record.case_name == name]
        return record

    def calls(self, name, *symbols, rank=0):
        """The calls that a rank made during one case."""
        end = self.record(name).finished
        ends = [record.finished for record in self.run.records if record.finished < end]
        start = max(ends, default=self.run.info.started)
        log = self._log_of(rank)
        first, last = (bisect(log, moment.timestamp(), key=itemgetter("time")) for moment in (start, end))
        return [call for call in log[first:last] if not symbols or call["symbol"] in symbols]

    @cached_property
    def _log_of(self):
        return cache(lambda rank: sorted(self.standin.calls(rank=rank), key=itemgetter("time")))

    def assert_passed_through(self, name, symbol, **arguments):
        """The case passed, its record names the symbol, and every rank called that with these arguments."""
        record = self.record(name)
        assert (record.status, record.device, record.symbol) == ("PASS", "npu", symbol), record
        for rank in range(record.world_size):
            calls = [call for call in self.calls(name, rank=rank) if _is_fused(call)]
            assert {call["symbol"] for call in calls} == {symbol}, calls
            for call in calls:
                found = {argument: call[argument] for argument in arguments}
                assert found == arguments, f"{found} != {arguments}"


def _is_fused(call):
    return call["symbol"].startswith("aclnn") and "group" in call


def sweep(standin, rows, *flags, ranks=2, environment=None):
    """Writes the rows, whose names must all differ, to one workbook per operator and runs them."""
    books = standin.folder / "books"
    for op in dict(rows):
        write_workbook(
            books / f"{op}.xlsx", {"Sheet1": [cells for o, cells in rows if o == op]}, operators()[op]
        )
    words = ["--xlsx", books, "--world_size", ranks, "--out", standin.folder / "out", *flags]
    return Swept(standin, launch(standin.folder, *words, env=environment or standin.environment()))
