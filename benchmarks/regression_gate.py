"""Does the regression gate tell a kernel slowed by 20% from an unchanged one? Runs on 2 cpu ranks.

Each comparison has a baseline of its own. This file is also the --kernels file of the changed runs.
"""

import argparse
import contextlib
import importlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from mc2_harness.cases.writer import write_workbook
from mc2_harness.cli.main import main
from mc2_harness.devices.cpu_kernels.library import kernels
from mc2_harness.results.store import load_run
from mc2_harness.results.timing import Timing
from op_class.all_reduce.plain import MatmulAllReduce
from op_class.registry import operators

CASE = {
    "case_name": "gate",
    "input_tensor_shape": [[128, 1024], [1024, 512]],
    "input_tensor_dtype": ["fp16", "fp16"],
    "input_tensor_range": [(-1, 1), (-1, 1)],
}
SLOWDOWN = 0.2
EXTRA_MB = 64


def npu_mm_all_reduce_base(*arguments: object) -> object:
    start = time.perf_counter()
    _scratch = torch.empty(EXTRA_MB * 2**20 if CHANGE == "hungry" else 0, dtype=torch.uint8)
    output = KERNEL(*arguments)
    end = start + (time.perf_counter() - start) * (1 + SLOWDOWN * (CHANGE == "slow"))
    while time.perf_counter() < end:
        pass
    return output


CHANGE = os.environ.get("KERNEL_CHANGE")
KERNEL = kernels()[MatmulAllReduce.entry]


def timed(workbook: Path, change: str, baseline: Path | None = None) -> tuple[Path, Timing]:
    """Runs the command line in a fork of this process, which spares each run the imports."""
    out = Path(tempfile.mkdtemp(dir=workbook.parent))
    flags = ["--xlsx", workbook, "--scene", "performance", "--device", "cpu", "--world_size", 2, "--out", out]
    flags += ["--kernels", __file__, *(["--baseline", baseline] if baseline else [])]

    def run() -> None:
        os.environ["KERNEL_CHANGE"] = change
        with (out / "console.txt").open("w") as console, contextlib.redirect_stdout(console):
            main([str(flag) for flag in flags])

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    [record] = load_run(out).records
    assert record.timing and record.timing.valid, record.message
    return out, record.timing


def benchmark(folder: Path, comparisons: int) -> bool:
    workbook = folder / "aclnnMatmulAllReduce.xlsx"
    write_workbook(workbook, {"Sheet1": [CASE]}, operators()[workbook.stem])
    baseline, first = timed(workbook, "none")
    extra_mb = timed(workbook, "hungry")[1].fused.memory_mb - first.fused.memory_mb
    alarms = {"none": 0, "slow": 0}
    slowed_by = []
    for _ in range(comparisons):
        runs = {change: timed(workbook, change, baseline) for change in alarms}
        for change, (_, timing) in runs.items():
            assert timing.change
            alarms[change] += timing.change.verdict == "slower"
            found = f"{timing.change.verdict} ({timing.change.ratio - 1:+.1%})"
            print(f"{change}: {found} +-{timing.fused.uncertainty:.1%}".ljust(40), end="")
            if change == "slow":
                slowed_by.append(timing.change.ratio - 1)
        print(flush=True)
        baseline = runs["none"][0]
    allowed = comparisons // 20
    print(f"unchanged kernel: {alarms['none']} alarms in {comparisons} (at most {allowed})")
    print(f"{SLOWDOWN:.0%} slower: flagged {alarms['slow']} times (at least {comparisons - allowed})")
    print(f"  that kernel measured {statistics.median(slowed_by):+.0%} (the median)")
    print(f"{EXTRA_MB} MB more: shows as {extra_mb:.1f} MB (within 10%)")
    return (
        max(alarms["none"], comparisons - alarms["slow"]) <= allowed and abs(extra_mb / EXTRA_MB - 1) <= 0.1
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--comparisons", type=int, default=20)
    count = parser.parse_args().comparisons
    for module in ("mc2_harness.engine.sweep", "scipy.stats"):
        importlib.import_module(module)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if benchmark(Path(scratch), count) else 1)
