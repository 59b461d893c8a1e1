"""Runs correct kernels on seeded awkward cases, and counts the default verdict's false alarms.

python -m benchmarks.false_alarms [RUNS]
"""

import random
import sys
from collections import Counter

from mc2_harness.cases.case import Case
from mc2_harness.engine.config import RunConfig
from mc2_harness.engine.workers import open_ranks
from mc2_harness.op_interface.loading import load_operators
from mc2_harness.op_interface.points import cells_of, legal
from mc2_harness.results.record import Status
from mc2_harness.scenes.table import SCENES
from mc2_harness.tools.selftest.trials import run_trial, trials
from mc2_harness.tools.selftest.variants import VARIANTS

OPERATORS = ("aclnnMatmulAllReduce", "aclnnAllGatherMatmul", "aclnnMatmulReduceScatter")
SHARE_BY_RANKS = {1: 0.1, 2: 0.75, 4: 0.11, 8: 0.035, 16: 0.005}
ROWS_AND_COLUMNS = (0, 1, 1, 2, 3, 17, 40, 65)
INNER = (0, 1, 2, 3, 7, 64, 64, 255, 300, 300, 1024, 4097)
LONGEST_INNER = 65535
RANGES = (
    *[(-1, 1)] * 6,
    *[(0, 1), (0, 10), (-10, 0), (-0.001, 0.001), (-100, 100), (0, 100), (99, 100)] * 2,
    *[(0, 0), (1, 1), (0.3, 0.3), (-7.7, -7.7), ("nan", "nan"), ("inf", "-inf"), ("inf", "inf")],
)


def awkward_cells(op, ranks, draw):
    point = {name: draw.choice(values) for name, values in op.options.items()}
    point |= {"ranks": ranks, "dtype": draw.choice(("fp16", "bf16", "fp32")), "k": draw.choice(INNER)}
    point |= {name: draw.choice(ROWS_AND_COLUMNS) for name in "mn"}
    if draw.random() < 0.03:
        point |= {"k": LONGEST_INNER, "m": draw.choice((1, 3)), "n": draw.choice((1, 17))}
    point["m"] *= op.sizes["m"].step(ranks)
    cells = cells_of(op, point)
    ranges = [draw.choice(RANGES) for _ in cells["input_tensor_range"]]
    if draw.random() < 0.4:
        ranges = ranges[:1] * len(ranges)
    name = f"{point} {ranges}"
    return cells | {"case_name": name, "input_tensor_range": ranges, "seed": draw.randrange(10**6)}


def main(runs):
    operators, draw = load_operators(), random.Random(runs)
    alarms, done = Counter(), 0
    with open_ranks(RunConfig(SCENES["npu"], requested_device="cpu"), run_trial) as cluster:
        for ranks, share in SHARE_BY_RANKS.items():
            goal = done + share * runs
            while done < goal:
                op = operators[draw.choice(OPERATORS)]
                cells, sampled = awkward_cells(op, ranks, draw), draw.random() < 0.3
                wrapper = draw.choice(VARIANTS)
                for trial in trials(
                    cluster, legal(op, cells, ranks), Case.of(cells), sampled, 300, [wrapper]
                ):
                    done += 1
                    alarms.update(trial.objecting)
                    if trial.result.status is not Status.PASS:
                        alarms["mistakes"] += 1
                        print(op.name, trial.case_name, sampled, wrapper.description, trial.result.message)
            print(f"{done} runs done, up to {ranks} ranks", file=sys.stderr)
    mistakes = alarms.pop("mistakes", 0)
    print(f"{mistakes} of {done} runs did not pass; false alarms of the named standards: {dict(alarms)}")
    return int(mistakes > 0)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 10_000))
