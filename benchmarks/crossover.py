"""Is a built-in crossover found in every run, with no false regression and no rank blamed wrongly?

Runs on 2 cpu ranks. Each run is the baseline of the next.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from mc2_harness.results.curves import curves_of
from mc2_harness.results.store import Run
from tests.performance import shaped_kernels
from tests.performance.shaped_kernels import CROSSES, CROSSOVER_ROWS, SLEEPS, SPINS
from tests.tool import launch


def run_once(folder: str, budget: float, delay_ms: int, is_first: bool) -> Run:
    flags = ["--op", "aclnnMatmulAllReduce", "--scene", "performance", "--world_size", 2, "--device", "cpu"]
    flags += ["--set", "m=32..256", f"n={CROSSES}", "--set", f"m={delay_ms}", f"n={SLEEPS},{SPINS}"]
    flags += ["--kernels", shaped_kernels.__file__, "--time-budget", budget]
    return launch(folder, *flags, *([] if is_first else ["--baseline", "latest"])).run


def findings(run: Run) -> dict[str, bool]:
    on_curve = [each for each in run.records if each.form.sizes["n"] == CROSSES]
    slow_ranks = {each.form.sizes["n"]: each.timing.slow_rank for each in run.records}
    [curve] = curves_of((each, None) for each in on_curve)
    changes = [each.timing.change for each in run.records if each.timing.change]
    return {
        f"the crossover is m={CROSSOVER_ROWS}": curve.crossover.size == CROSSOVER_ROWS,
        "no regression": all(change.verdict != "slower" for change in changes),
        "the sleeping rank is named": slow_ranks[SLEEPS] == 1,
        "the spinning rank is named": slow_ranks[SPINS] == 1,
        "no rank is blamed on the curve": all(each.timing.slow_rank is None for each in on_curve),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--time-budget", type=float, default=0.5)
    parser.add_argument("--delay-ms", type=int, default=20)
    args = parser.parse_args()
    held = Counter()
    with tempfile.TemporaryDirectory() as folder:
        run_once(folder, args.time_budget, args.delay_ms, is_first=True)
        for _ in range(args.runs):
            held.update(findings(run_once(folder, args.time_budget, args.delay_ms, is_first=False)))
    for finding, count in held.items():
        print(f"{finding}: in {count:d} runs of {args.runs}")
    return int(min(held.values()) < args.runs)


if __name__ == "__main__":
    sys.exit(main())
