"""Lists failing, flaky, slower and faster cases from the database, or shows named cases run by run."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from mc2_harness.cli.database_flags import add_database_flags, not_a_url
from mc2_harness.engine.collector import without_collector
from mc2_harness.errors import InputError
from mc2_harness.results.files import printable

if TYPE_CHECKING:
    from mc2_harness.results.database.trends import History


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cases", nargs="*", type=not_a_url, metavar="CASE", help="a case name")
    parser.add_argument("--op", help="only this operator")
    parser.add_argument(
        "--days", type=int, default=90, help="how many days before the newest run to include (default: 90)"
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="also plot each case's time and margin")
    add_database_flags(parser)


@without_collector()
def run(args: argparse.Namespace) -> int:
    from mc2_harness.results.database.connection import Database
    from mc2_harness.results.database.findings import FINDINGS
    from mc2_harness.results.database.trends import load_histories, runs_without_cases

    database = Database(args.db, args.out)
    histories = load_histories(database, args.days, args.op, args.cases)
    missing = sorted(set(args.cases) - {history.case.case_name for history in histories})
    if missing or not histories:
        wanted = ", ".join(missing) or "any case"
        of_operator = f" of {args.op}" if args.op else ""
        raise InputError(f"no result for {wanted}{of_operator} within {args.days} days of the newest run")
    for title, describe in FINDINGS.items():
        findings = [(history, lines) for history in histories if (lines := describe(history))]
        print(f"{title}: {len(findings)} of {len(histories)} cases")
        for history, lines in findings:
            print(f"  {_name(history)}", *map(printable, lines), sep="\n      ")
    if empty := runs_without_cases(database):
        print(f"Did not start: {len(empty)} run(s), so the results above may be old: {', '.join(empty)}")
    if args.cases:
        for history in histories:
            _print_timeline(history)
    if args.html:
        from mc2_harness.results.pages.trends import write_trends

        write_trends(histories, empty, args.html)
        print(f"wrote {args.html}")
    return 0


def _name(history: History) -> str:
    case = history.case
    place = " ".join(filter(None, [case.device, case.chip]))
    facts = [case.op, case.sheet, f"scene {case.scene}", case.checks, f"{case.world_size} ranks on {place}"]
    return printable(f"{case.case_name}  ({', '.join(filter(None, facts))})")


def _print_timeline(history: History) -> None:
    print(f"\n{_name(history)}")
    previous = None
    for outcome in history.outcomes:
        time = f"{outcome.fused_us:.1f} us" if outcome.fused_us else f"{outcome.seconds:.2f} s"
        versions = outcome.run.changes_since(previous) if previous else outcome.run.known_versions
        notes = "  ".join(filter(None, [outcome.fault, versions]))
        print(f"  {outcome.run.id}  {outcome.status:7} {time:>12}  {notes}".rstrip())
        previous = outcome.run
