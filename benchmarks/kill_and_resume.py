"""Kills an 8-rank sweep at random moments and resumes it. Each case must end up recorded exactly once."""

import argparse
import contextlib
import io
import json
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.sweeps.books import ALL_REDUCE, book, plain_cases
from tests.tool import launch, start

RANKS = 8
ROWS = plain_cases(12)


def killed_and_resumed(moment: float | None) -> tuple[bool, int, float]:
    """Whether each case is there once, how many were before the kill, and how long the last start ran."""
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(io.StringIO()):
        folder = Path(name)
        flags = ("--xlsx", book(folder, ROWS), "--world_size", RANKS, "--resume")
        if moment is not None:
            first = start(folder, *flags)
            time.sleep(moment)
            first.process.kill()
            first.wait()
        before = sum(file.read_text().count("\n") for file in folder.glob("runs/2*/results.jsonl"))
        began = time.monotonic()
        run = launch(folder, *flags)
        seconds = time.monotonic() - began
        names = Counter(row["case_name"] for row in ROWS)
        lines = (run.run.folder / "results.jsonl").read_text().splitlines()
        verdicts = [[name, str(rank), "PASS"] for name in names for rank in range(RANKS)]
        is_whole = (
            Counter(json.loads(line)["case_name"] for line in lines) == names
            and Counter(name for (name,) in run.csv("case_name.csv")) == names
            and sorted(run.csv(f"{ALL_REDUCE}_result.csv")) == sorted(verdicts)
        )
        return is_whole, before, seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    kills = parser.parse_args().kills
    # The first run also pays for the imports.
    duration = min(killed_and_resumed(None)[2] for _ in range(2))
    moments, whole = random.Random(0), 0
    for _ in range(kills):
        moment = moments.uniform(0, duration)
        is_whole, before, _ = killed_and_resumed(moment)
        whole += is_whole
        print(f"killed at {moment:.2f} s, after {before} cases: {'whole' if is_whole else 'NOT WHOLE'}")
    print(f"{whole} of {kills} runs ended with each of {len(ROWS)} cases exactly once")
    return int(whole < kills)


if __name__ == "__main__":
    sys.exit(main())
