"""Runs correct kernels on seeded awkward cases, and counts the default verdict's false alarms.

python -m benchmarks.false_alarms [RUNS] [--seed N] [--seconds S] [--world_size N]

Four cases in five are those of a hunt: any operator, with any kind of data. The others are plain matmuls with
empty shapes, a very long K, and constant or overflowing ranges.
"""

import argparse
import math
import random
import sys
import time
from collections import Counter
from contextlib import suppress

from mc2_harness.cases.case import Case
from mc2_harness.engine.config import RunConfig
from mc2_harness.engine.workers import open_ranks
from mc2_harness.errors import InputError
from mc2_harness.op_interface.loading import load_operators
from mc2_harness.op_interface.points import cells_of, legal
from mc2_harness.op_interface.tracing import traits_of
from mc2_harness.results.record import Status
from mc2_harness.scenes.table import SCENES
from mc2_harness.tools.hunt.stream import Stream
from mc2_harness.tools.selftest.trials import run_trial, trials
from mc2_harness.tools.selftest.variants import VARIANTS

PLAIN_SHARE = 0.2
MOST_OUTPUT_ELEMENTS = 1 << 16
PLAIN = ("aclnnMatmulAllReduce", "aclnnAllGatherMatmul", "aclnnMatmulReduceScatter")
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


def cases(operators, ranks, draw):
    streams = {}
    for op in operators.values():
        with suppress(InputError):  # it does not take this number of ranks
            streams[op] = Stream(op, ranks, (), draw.randrange(10**6)).at_random()
    while True:
        if draw.random() < PLAIN_SHARE:
            op = operators[draw.choice(PLAIN)]
            cells = awkward_cells(op, ranks, draw)
        else:
            op = draw.choice(list(streams))
            cells = next(streams[op])
        operator = legal(op, cells, ranks)
        if traits_of(operator).workload.output_elements <= MOST_OUTPUT_ELEMENTS:
            yield operator, Case.of(cells)


def main(args):
    operators, draw = load_operators(), random.Random(args.seed)
    alarms, runs, mistakes = Counter(), Counter(), 0
    deadline = time.monotonic() + args.seconds
    with open_ranks(RunConfig(SCENES["npu"], requested_device="cpu"), run_trial) as cluster:
        for ranks, share in ({args.world_size: 1} if args.world_size else SHARE_BY_RANKS).items():
            goal, drawn = runs.total() + share * args.runs, cases(operators, ranks, draw)
            while runs.total() < goal and time.monotonic() < deadline:
                (operator, case), sampled, wrapper = next(drawn), draw.random() < 0.3, draw.choice(VARIANTS)
                for trial in trials(cluster, operator, case, sampled, 300, [wrapper]):
                    runs[operator.data] += 1
                    alarms.update(trial.objecting)
                    if trial.result.status is not Status.PASS:
                        mistakes += 1
                        print(case.cells, sampled, wrapper.description, trial.result.message, flush=True)
            print(f"{runs.total()} runs done, up to {ranks} ranks", file=sys.stderr)
    print(
        f"{mistakes} of {runs.total()} runs did not pass; false alarms of the named standards: {dict(alarms)}"
    )
    print(f"runs by kind of data: {dict(runs)}")
    return int(mistakes > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="?", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop early")
    parser.add_argument("--world_size", type=int, help="default: 1 to 16 ranks")
    sys.exit(main(parser.parse_args()))
