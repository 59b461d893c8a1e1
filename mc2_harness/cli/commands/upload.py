"""Stores runs in a database; with no arguments, the latest run."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING

from mc2_harness.cli.database_flags import add_database_flags, not_a_url
from mc2_harness.cli.terminal import warn
from mc2_harness.devices.ascend_versions import ascend_versions
from mc2_harness.engine.collector import without_collector
from mc2_harness.results.files import printable

if TYPE_CHECKING:
    from mc2_harness.results.database.connection import Database


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="*",
        type=not_a_url,
        metavar="RUN",
        help="a run's id or folder; or NAME, to publish {NAME}_result.csv in the established forms",
    )
    add_database_flags(parser)


@without_collector()
def run(args: argparse.Namespace) -> int:
    from mc2_harness.results.database.connection import Database
    from mc2_harness.results.database.upload import upload
    from mc2_harness.results.report.completeness import gaps_in_run
    from mc2_harness.results.store import load_runs

    database = Database(args.db, args.out)
    if _is_established_call(args.runs, args.out):
        _publish(args.runs[0], args.out, database)
        return 0
    for each in load_runs(args.runs or ["latest"], args.out):
        outcome = upload(each, database)
        unfinished = "" if each.info.finished else ", unfinished"
        print(f"run {each.info.id} ({len(each.records)} cases on {each.info.device}{unfinished}): ", end="")
        print(f"{outcome} ({database})")
        for gap in gaps_in_run(each):
            warn(printable(gap))
    return 0


def _is_established_call(words: list[str], out: Path) -> bool:
    """NAME [LOOP [FAIL_NUM]], where NAME is not a run."""
    if not 1 <= len(words) <= 3 or not all(word.isdecimal() for word in words[1:]):
        return False
    name = words[0]
    if not re.fullmatch(r"[^/]{1,200}", name) or name == "latest":
        return False
    return (out / f"{name}_result.csv").exists() or not (
        Path(name).exists() or (out / "runs" / name).exists()
    )


def _publish(name: str, out: Path, database: Database) -> None:
    from mc2_harness.results.database.established_tables import EstablishedTask
    from mc2_harness.results.database.established_verdicts import read_verdicts

    task = EstablishedTask(name, read_verdicts(name, out), ascend_versions()["cann_timestamp"])
    for case, failure in task.verdicts.failures.items():
        if failure:
            print(f"{printable(case)}: {failure}")
    print(f"{task.failed} of {len(task.verdicts.failures)} cases failed; wrote {task.write_csv(out)}")
    outcome = task.send(database)
    if outcome == "no tables":
        print(f"{database} has no op_alpha and op_alpha_detail tables, so nothing was sent")
    else:
        print(f"op_alpha, version {task.version}: {outcome} ({database})")
