"""Uploads and renders a run of 10,000 cases and one of 1,000. Target: about ten times the time, or less."""

import contextlib
import gc
import io
import math
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from mc2_harness.cli.main import main as command
from mc2_harness.results.record import Status, WrongOutput
from tests.results.samples import record, stored_run, timing

WRONG = [
    WrongOutput(rank=rank, output="output", shape=[64, 64], wrong_elements=9, error_map=["09" * 16] * 16)
    for rank in range(8)
]


def store(out: Path, cases: int) -> None:
    """One case in twenty fails, and the others have timings."""
    records = [
        record(number, timing=timing(100 + number % 50, 200))
        if number % 20
        else record(number, Status.FAIL, fault="region", ranks=list(range(8)), wrong_outputs=WRONG)
        for number in range(1, cases + 1)
    ]
    stored_run(out, records)


def seconds(cases: int) -> dict[str, float]:
    """Processor time after the imports: the least of three tries."""
    taken = {"upload": math.inf, "report": math.inf}
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        store(Path(out), cases)
        for attempt in range(3):
            for job, *flags in (["upload", "--db", f"sqlite:///{out}/{attempt}.db"], ["report"]):
                gc.collect()
                start = time.process_time()
                assert command([job, *flags, "--out", out]) == 0
                taken[job] = min(taken[job], time.process_time() - start)
    return taken


def main() -> None:
    small, large = seconds(1000), seconds(10_000)
    for taken in (small, large):
        taken["both"] = sum(taken.values())
    for job in small:
        ratio = large[job] / small[job]
        print(f"{job}: 1,000 cases {small[job]:.2f} s, 10,000 cases {large[job]:.2f} s; ratio {ratio:.1f}")


if __name__ == "__main__":
    main()
