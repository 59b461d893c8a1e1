"""Judges each performance case of a run against an earlier run: slower, faster or unchanged."""

import argparse
from pathlib import Path

from mc2_harness.cases.errors import InputError
from mc2_harness.cli.performance import add_smallest_effect, smallest_effect
from mc2_harness.cli.timing_text import count_changes, describe_case_change


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("baseline", metavar="BASELINE", help="the earlier run: its folder, or its id")
    parser.add_argument("run", metavar="RUN", help="the run to judge: its folder, its id, or latest")
    parser.add_argument("--out", type=Path, default=Path(), metavar="DIR", help="where ids are looked up")
    add_smallest_effect(parser)


def run(args: argparse.Namespace) -> int:
    from mc2_harness.results.regression import compare_runs, refuse_unlike
    from mc2_harness.results.store import load_run, row_key

    baseline, current = load_run(args.baseline, args.out), load_run(args.run, args.out)
    refuse_unlike(baseline.info, current.info)
    changes = compare_runs(baseline.records, current.records, smallest_effect(args))
    for record in current.records:
        if change := changes.get(row_key(record)):
            print(describe_case_change(record, change))
    verdicts = {change.verdict for change in changes.values()}
    if verdicts <= {"not compared"}:
        raise InputError("nothing to compare: no case has a valid timing of the same row in both runs")
    print(count_changes(changes.values()))
    return 1 if "slower" in verdicts else 0
