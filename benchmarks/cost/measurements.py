"""One function for each target. It measures both sides of every ratio that it gives."""

import gc
import io
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import openpyxl

from benchmarks.cost.cases import Case, small, tiny, write_workbook
from benchmarks.cost.methods import bare, established, harness, host_seconds, ours
from benchmarks.cost.modes import PLAIN, mode_rows, row
from benchmarks.cost.processes import Run, python
from benchmarks.cost.table import Line, mebibytes, milliseconds, seconds, times, times_less
from mc2_harness.cli.main import main

FLAT = 1.03
MODE_COST = 2
ONE_CASE = Case(128, 512, 256, "fp16")
_KERNELS = Path(__file__).parent / "kernels"


@dataclass(frozen=True)
class Scale:
    ranks: int
    rounds: int
    """How often a run of a few seconds is repeated for its median."""
    sweep: int
    large: Case
    many: int
    rows: int
    fp32: Case
    mode: Case
    """The shape on which the quantised and routed modes are compared."""
    expert: tuple[int, int]
    """Its hidden and intermediate sizes."""


FULL = Scale(
    ranks=8,
    rounds=3,
    sweep=50,
    large=Case(4096, 3584, 8192),
    many=5000,
    rows=10_000,
    fp32=Case(4096, 4096, 32000, "fp32"),
    mode=Case(96, 1024, 8192),
    expert=(7168, 2048),
)
QUICK = Scale(
    ranks=2,
    rounds=1,
    sweep=5,
    large=Case(1024, 512, 2048),
    many=200,
    rows=500,
    fp32=Case(256, 512, 2000, "fp32"),
    mode=Case(16, 1024, 256),
    expert=(1024, 256),
)


def medians(scale: Scale, *jobs: Callable[[], Run]) -> list[float]:
    """The jobs take turns, so that a drift of the machine reaches all of them."""
    rounds = [[job().seconds for job in jobs] for _ in range(scale.rounds)]
    return [median(each) for each in zip(*rounds, strict=True)]


def start_up(scale: Scale) -> Iterator[Line]:
    own, torch = medians(scale, partial(ours, [ONE_CASE], scale.ranks), partial(python, "-c", "import torch"))
    yield times(f"one case, {scale.ranks} ranks", seconds(own), seconds(torch, "import torch"), 2)


def one_case(scale: Scale) -> Iterator[Line]:
    [own] = medians(scale, partial(ours, [ONE_CASE], scale.ranks))
    theirs = established([ONE_CASE], scale.ranks).seconds
    yield times_less(f"one case, {scale.ranks} ranks", seconds(own), seconds(theirs, "established"), 10)


def sweep(scale: Scale) -> Iterator[Line]:
    cases, work = small(scale.sweep), f"{scale.sweep} small cases, {scale.ranks} ranks"
    own, floor = medians(scale, partial(ours, cases, scale.ranks), partial(bare, cases, scale.ranks))
    yield times(work, seconds(own), seconds(floor, "bare loop"), 1.15)
    yield times_less(work, seconds(own), seconds(established(cases, scale.ranks).seconds, "established"), 3)


def large(scale: Scale) -> Iterator[Line]:
    cases = [scale.large, scale.large._replace(m=16)]
    own, theirs = ours(cases, 2), established(cases, 2)
    yield times_less(
        "two large cases, 2 ranks, outside the kernels",
        seconds(own.seconds - own.device_seconds),
        seconds(theirs.seconds - theirs.device_seconds, "established"),
        8,
    )
    yield times("- inside them", seconds(own.device_seconds), seconds(theirs.device_seconds, "established"))


def memory(scale: Scale) -> Iterator[Line]:
    def above_start_up(method: Callable[..., Run]) -> int:
        # Enough tiny cases for the ranks to be seen alive.
        idle, busy = (method(cases, 2, watched=True) for cases in (tiny(100), [scale.large]))
        return busy.rank_peak - idle.rank_peak

    own, floor, call = above_start_up(ours), above_start_up(bare), scale.large.call_bytes
    yield times(
        "memory of a rank on the large case, less the kernels'",
        mebibytes(own - (floor - call)),
        mebibytes(call, "inputs and outputs"),
        3,
    )
    yield times("- its peak above start-up", mebibytes(own), mebibytes(floor, "bare loop"))


def many_cases(scale: Scale) -> Iterator[Line]:
    few, many = (ours(tiny(count), 2, watched=True) for count in (scale.many // 10, scale.many))
    work, label = f"{scale.many:,} tiny cases, 2 ranks", f"for {scale.many // 10}"
    yield times(work, seconds(many.seconds), seconds(few.seconds, label), 11)
    yield times(
        "- memory of the leader", mebibytes(many.leader_peak), mebibytes(few.leader_peak, label), FLAT
    )
    yield times("- memory of a rank", mebibytes(many.rank_peak), mebibytes(few.rank_peak, label), FLAT)


def tall(scale: Scale) -> Iterator[Line]:
    m = scale.large.m // 10
    (short, in_short), (long, in_long) = (_alone(scale.large._replace(m=each)) for each in (m, 10 * m))
    label = f"for M = {m}"
    yield times(f"the large case with M = {10 * m}, 2 ranks", seconds(long), seconds(short, label), 11)
    yield times("- without start-up", seconds(in_long), seconds(in_short, label))


def _alone(case: Case) -> tuple[float, float]:
    """The seconds of the whole command, and of its only case."""
    run, [record] = harness([case], 2)
    run.require(record["status"] == "PASS", "the case failed")
    return run.seconds, record["seconds"]["total"]


def check(scale: Scale) -> Iterator[Line]:
    with TemporaryDirectory() as folder:
        _check(write_workbook(Path(folder), [ONE_CASE], 8), rows=1)  # pays for the imports
        path = write_workbook(Path(folder), small(scale.rows), 8)
        gc.freeze()  # or openpyxl would pay for collections that walk the objects of torch
        # Once only: a second check in one process could find its cells already parsed.
        before, own, after = _read(path), _check(path, scale.rows), _read(path)
    yield times(f"check on {scale.rows:,} rows", seconds(own), seconds((before + after) / 2, "openpyxl"), 5)


def _check(path: Path, rows: int) -> float:
    start = time.perf_counter()
    with redirect_stdout(io.StringIO()) as output:
        status = main(["check", str(path)])
    run = Run(time.perf_counter() - start, exit_status=status, output=output.getvalue())
    run.require(status == 0 and f"{rows} case" in run.output, "check did not accept every row")
    return run.seconds


def _read(path: Path) -> float:
    """In openpyxl's fastest way."""
    start = time.perf_counter()
    book = openpyxl.load_workbook(path, read_only=True)
    list(book.worksheets[0].values)
    book.close()
    return time.perf_counter() - start


def failing(scale: Scale) -> Iterator[Line]:
    m, k, n, *_ = scale.fp32
    passed = ours([scale.fp32], 2, watched=True)
    yield Line(f"fp32 [{m},{k}] x [{k},{n}], 2 ranks, PASS", _time_and_memory(passed.seconds, passed))
    for kernel, fault in (("tf32", "low-precision"), ("one_wrong_element", "isolated")):
        run, [record] = harness([scale.fp32], 2, "--kernels", _KERNELS / f"{kernel}.py", watched=True)
        run.require(record.get("fault") == fault, f"the kernel {kernel} was not found to be {fault}")
        line = times(f"- FAIL, {fault}", seconds(run.seconds), seconds(passed.seconds, "PASS"), 2)
        yield line._replace(ours=_time_and_memory(run.seconds, run))


def _time_and_memory(time: float, run: Run) -> str:
    return f"{seconds(time)}, {mebibytes(run.rank_peak, 'a rank')}"


def modes(scale: Scale) -> Iterator[Line]:
    """A line for each operator, which gives its most costly mode."""
    m, k, n, *_ = scale.mode
    plain = [row(PLAIN, f"bf16_{each}", {"m": m, "k": k, "n": n, "dtype": "bf16"}) for each in range(7)]
    rows = list(mode_rows(m, k, n))
    _, host = host_seconds([*plain, *rows])
    usual = median(host[: len(plain)])
    # As if each row had as many weight elements as the bf16 one.
    costs = [
        (time * k * n / each.weight_elements, each)
        for time, each in zip(host[len(plain) :], rows, strict=True)
    ]
    within = sum(cost <= MODE_COST * usual for cost, _ in costs)
    yield Line(
        f"host time of a {m} x {k} x {n} row, 2 ranks", f"{within} of {len(rows)} modes meet the target"
    )
    for op, group in groupby(costs, lambda cost: cost[1].op):
        cost, worst = max(group, key=lambda cost: cost[0])
        yield times(f"- {op.name}, {worst.mode}", milliseconds(cost), milliseconds(usual, "bf16"), MODE_COST)


def mega_moe(scale: Scale) -> Iterator[Line]:
    hidden, intermediate = scale.expert
    point = {"m": 56, "e": 4, "top_k": 8, "hidden": hidden, "intermediate": intermediate, "mode": "mx_e4m3"}
    run, [host] = host_seconds([row("aclnnMegaMoe", "mx_e4m3", point)], watched=True)
    work = f"host time of MegaMoe, MX, 2 ranks with 4 experts of {hidden} x {intermediate}"
    yield Line(work, _time_and_memory(host, run))


MEASUREMENTS = {
    each.__name__: each
    for each in (start_up, one_case, sweep, large, modes, mega_moe, failing, memory, many_cases, tall, check)
}
