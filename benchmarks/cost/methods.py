"""The three ways to run some cases. Each starts in an empty folder, and is checked to have done its work."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.cost import modes
from benchmarks.cost.cases import Case, write_workbook
from benchmarks.cost.processes import Run, python

Record = dict[str, Any]


def harness(
    cases: Sequence[Case], ranks: int, *flags: object, watched: bool = False
) -> tuple[Run, list[Record]]:
    """The whole command with the default verdict, and its records whatever they say."""
    with TemporaryDirectory() as folder:
        write_workbook(Path(folder), cases, ranks)
        return _sweep(Path(folder), len(cases), ranks, flags, watched)


def host_seconds(rows: Sequence[modes.Row], watched: bool = False) -> tuple[Run, list[float]]:
    """Of each row: its time outside the cascade and the kernel."""
    with TemporaryDirectory() as folder:
        modes.write_workbooks(Path(folder), rows)
        run, records = _sweep(Path(folder), len(rows), modes.RANKS, (), watched)
    run.require(all(each["status"] == "PASS" for each in records), "a case failed")
    times = {(each["op"], each["case_name"]): each["seconds"] for each in records}
    return run, [
        times[row.op.name, row.mode]["total"] - times[row.op.name, row.mode]["device"] for row in rows
    ]


def _sweep(
    folder: Path, count: int, ranks: int, flags: Sequence[object], watched: bool
) -> tuple[Run, list[Record]]:
    command = ["mc2_test.py", "--xlsx", *folder.glob("*.xlsx"), "--device", "cpu", "--out", folder, *flags]
    run = python(*command, watched_ranks=ranks * watched)
    results = folder / "runs/latest/results.jsonl"
    run.require(results.exists(), "the harness wrote no record")
    records = [json.loads(line) for line in results.read_text().splitlines()]
    run.require([each["world_size"] for each in records] == [ranks] * count, "records are missing")
    run.device_seconds = sum(each["seconds"]["device"] for each in records)
    return run, records


def ours(cases: Sequence[Case], ranks: int, watched: bool = False) -> Run:
    run, records = harness(cases, ranks, watched=watched)
    run.require(run.exit_status == 0 and all(each["status"] == "PASS" for each in records), "a case failed")
    return run


def established(cases: Sequence[Case], ranks: int) -> Run:
    with TemporaryDirectory() as folder:
        workbook = write_workbook(Path(folder), cases, ranks)
        seconds = 0.0
        for scene in ("cpu", "npu"):
            run = python("-m", "benchmarks.cost.established", scene, workbook)
            run.require(run.exit_status == 0, f"the established method's {scene} launch failed")
            seconds += run.seconds
        results, timings = (
            list(csv.reader(Path(folder, name).read_text().splitlines()))
            for name in ("result.csv", "device_seconds.csv")
        )
    verdicts = [verdict for *_, verdict in results]
    run.require(verdicts == ["PASS"] * ranks * len(cases), "the established method failed a case")
    # As in the harness's record, a case's time on the device is that of its slowest rank.
    slowest = dict(sorted((name, float(seconds)) for name, seconds in timings))
    return Run(seconds, sum(slowest.values()))


def bare(cases: Sequence[Case], ranks: int, watched: bool = False) -> Run:
    with TemporaryDirectory() as folder:
        path = Path(folder, "cases.json")
        path.write_text(json.dumps(cases))
        # With huge pages, as the harness has them.
        run = python(
            "-m", "benchmarks.cost.bare", path, ranks, watched_ranks=ranks * watched, THP_MEM_ALLOC_ENABLE="1"
        )
    run.require(run.exit_status == 0, "the bare loop failed")
    return run
