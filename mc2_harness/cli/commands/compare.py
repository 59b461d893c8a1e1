"""Judges each performance case of a run against an earlier run: slower, faster or unchanged."""

import argparse
from pathlib import Path

from mc2_harness.cli.flags import add_smallest_effect
from mc2_harness.errors import InputError
from mc2_harness.results.timing import SMALLEST_EFFECT
from mc2_harness.scenes.performance.text import NOTHING_TO_COMPARE, count_changes, describe_case_change


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("baseline", metavar="BASELINE", help="the earlier run: its folder, or its id")
    parser.add_argument("run", metavar="RUN", help="the run to judge: its folder, its id, or latest")
    parser.add_argument("--out", type=Path, default=Path(), metavar="DIR", help="where ids are looked up")
    add_smallest_effect(parser)


def run(args: argparse.Namespace) -> int:
    from mc2_harness.results.curves import curves_of, describe_curves
    from mc2_harness.results.record import Status, row_key
    from mc2_harness.results.regression import compare_runs, refuse_unlike
    from mc2_harness.results.report.completeness import gaps_in_run
    from mc2_harness.results.store import load_run

    baseline, current = load_run(args.baseline, args.out), load_run(args.run, args.out)
    if baseline.info.id == current.info.id:
        raise InputError(f"run {current.info.id} cannot be its own baseline: give an earlier run")
    refuse_unlike(baseline.info, current.info)
    changes = compare_runs(baseline.records, current.records, args.smallest_effect or SMALLEST_EFFECT)
    for record in current.records:
        if change := changes.get(row_key(record)):
            print(describe_case_change(record, change))
    for line in describe_curves(curves_of((each, changes.get(row_key(each))) for each in current.all_cases)):
        print(line)
    verdicts = {change.verdict for change in changes.values()}
    if verdicts <= {"not compared"}:
        raise InputError(NOTHING_TO_COMPARE)
    print(count_changes(changes.values()))
    # A kernel so slow that it times out has no timing to be slower.
    if failed := sum(record.status not in (Status.PASS, Status.SKIP) for record in current.records):
        print(f"{failed} case(s) did not pass")
    if failed or "slower" in verdicts:
        return 1
    if gap := next(gaps_in_run(current), None):
        raise InputError(gap)
    return 0
