"""A seeded night of 30 operators on two chips, and the night before it."""

from datetime import datetime, timedelta, timezone
from pathlib import Path

import numpy as np

from mc2_harness.results.record import CaseForm, Element, Failure, InputForm, Margin, Status, WrongOutput
from mc2_harness.results.store import Run
from mc2_harness.results.timing import Timing
from mc2_harness.results.timing_statistics import Work, measurement
from tests.results.samples import info, record

OPERATORS = [f"aclnnQuantMatmulAllReduceV{number:02}" for number in range(30)]
CHIPS = ("910B", "910D")
SIZES = [16 << step for step in range(8)]
RANKS = 8
START = datetime(2026, 3, 1, 2, tzinfo=timezone.utc)


def form(m, n=512, dtype="fp16", **options):
    shapes = {"x1": [m, 1024], "x2": [1024, n]}
    inputs = [InputForm(name=name, shape=shape, dtype=dtype) for name, shape in shapes.items()]
    return CaseForm(sizes={"m": m, "k": 1024, "n": n}, options=options, inputs=inputs)


def timed(rng, fused_us, cascade_us, m=128, noise=0.03, samples=30, **fields):
    def measured(median_us):
        times = median_us * rng.lognormal(0, noise, (samples, 1)) * rng.uniform(0.98, 1, RANKS)
        found = measurement(times, 12.5, Work(flops=2 * m * 1024 * 512, bus_bytes=m * 512 * 3.5))
        return found.model_copy(update={"rank_own_us": [median_us / 3] * RANKS})

    phases = {"compute_us": 0.45 * cascade_us, "communication_us": 0.55 * cascade_us}
    return Timing(fused=measured(fused_us), cascade=measured(cascade_us), **phases | fields)


def wrong_rows(m):
    tiles = ["0" * 32] * 12 + ["0" * 24 + "9" * 8] * 3 + ["0" * 24 + "3" * 8]
    worst = [Element(index=[m - 2, 400], expected=938.11, actual=0)]
    wrong = {"output": "y", "shape": [m, 512], "wrong_elements": 1918, "worst": worst, "error_map": tiles}
    return {
        "fault": "unwritten",
        "message": "the last rows of columns 384-511 are all zero",
        "ranks": [2, 3],
        "wrong_outputs": [WrongOutput(rank=rank, **wrong) for rank in (2, 3)],
    }


def night(cases_per_operator=12, is_baseline=False):
    """On 910D the last operator has 3 new failures, and the first a regression, a flake and a lost result."""
    rng = np.random.default_rng(int(is_baseline))
    runs = []
    for chip in CHIPS:
        cases = [
            _case(rng, op, number, is_troubled=chip == "910D" and not is_baseline)
            for op in OPERATORS
            for number in range(1, cases_per_operator + 1)
        ]
        started = START - timedelta(days=is_baseline)
        run_id = f"{started:%Y%m%d-%H%M%S}-{chip}"
        described = info(id=run_id, chip=chip, host="server7", working_folder="/data/night build")
        described.started = described.finished = started
        described.versions = {"label": "4f2a9c1" if is_baseline else "b71e03d", "cann": "8.5.0"}
        parts = [case for case in cases if case.attempt], [case for case in cases if not case.attempt]
        runs.append(Run(Path(run_id), described, *parts))
    return runs


def _case(rng, op, number, is_troubled):
    """The first cases of each operator are a curve over m."""
    is_timed = number <= len(SIZES)
    m = SIZES[number - 1] if is_timed else 16 * number
    fields = {"op": op, "workbook": f"{op}.xlsx", "world_size": RANKS, "form": form(m)}
    fields |= {"case_name": f"q{op[-2:]}_fp16_row{number}_m{m}_k1024_n512", "margin": Margin(worst_units=1.2)}
    if is_timed:
        slowdown = 23 if is_troubled and (op, number) == (OPERATORS[0], 6) else 1
        timing = timed(rng, slowdown * (60 + m / 8), 40 + m / 2.7, m)
        fields |= {"scene": "performance", "purpose": "performance", "timing": timing}
    if (op, number) == (OPERATORS[3], 9):
        return record(number, Status.FAIL, **fields | wrong_rows(m) | {"margin": None})
    if is_troubled and op == OPERATORS[-1] and number in (7, 10, 11):
        if is_timed:
            timing.valid = False
        return record(number, Status.FAIL, **fields | wrong_rows(m) | {"margin": None})
    if is_troubled and (op, number) == (OPERATORS[0], 9):
        fields["earlier_failures"] = [Failure(status=Status.TIMEOUT, message="rank 5 hung")]
    if is_troubled and (op, number) == (OPERATORS[0], 10):
        return record(number, Status.ERROR, attempt=0, message="no result", **fields | {"margin": None})
    return record(number, **fields)
