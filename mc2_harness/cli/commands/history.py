"""Lists failing, flaky, slower and faster cases from the database, or shows named cases run by run."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from mc2_harness.cli.database_flags import add_database_flags, not_a_url
from mc2_harness.errors import InputError
from mc2_harness.results.files import printable

if TYPE_CHECKING:
    from mc2_harness.results.database.trends import History, StoredRun


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cases", nargs="*", type=not_a_url, metavar="CASE", help="a case name")
    parser.add_argument("--op", help="only this operator")
    parser.add_argument("--days", type=int, default=90, help="how far before the newest run to look (90)")
    add_database_flags(parser)


def run(args: argparse.Namespace) -> int:
    from mc2_harness.results.database.connection import Database
    from mc2_harness.results.database.trends import load_histories, runs_without_cases

    database = Database(args.db, args.out)
    histories = load_histories(database, args.days, args.op, args.cases)
    missing = sorted(set(args.cases) - {history.case.case_name for history in histories})
    if missing or not histories:
        wanted = ", ".join(missing) or "any case"
        of_operator = f" of {args.op}" if args.op else ""
        raise InputError(f"no result for {wanted}{of_operator} within {args.days} days of the newest run")
    for title, describe in (("Failing", _failing), ("Flaky", _flaky), ("Time changed", _time_change)):
        findings = [(history, text) for history in histories if (text := describe(history))]
        print(f"{title}: {len(findings)} of {len(histories)} cases")
        for history, text in findings:
            print(f"  {_name(history)}\n      {text}")
    if empty := runs_without_cases(database):
        print(f"Did not start: {len(empty)} run(s), so the results above may be old: {', '.join(empty)}")
    if args.cases:
        for history in histories:
            _print_timeline(history)
    return 0


def _name(history: History) -> str:
    case = history.case
    place = " ".join(filter(None, [case.device, case.chip]))
    facts = [case.op, case.sheet, f"scene {case.scene}", case.checks, f"{case.world_size} ranks on {place}"]
    return printable(f"{case.case_name}  ({', '.join(filter(None, facts))})")


def _failing(history: History) -> str:
    if not (streak := history.failing_streak):
        return ""
    first, last, passed = streak[0], streak[-1], history.last_pass
    verdict = f"{last.status} ({last.fault})" if last.fault else last.status
    verdict = verdict if last.attempt else "no result"
    label = f" (label {first.run.versions['label']})" if first.run.versions.get("label") else ""
    since = f"{verdict} since run {first.run.id}{printable(label)}, {len(streak)} run(s) up to {last.run.id}"
    since += f"\n      with {_versions(first.run)}\n      "
    if passed is None:
        return since + "no pass in this period"
    changes = _version_changes(passed.run, first.run) or "the same versions"
    return since + f"last passed in run {passed.run.id}; then {changes}"


def _flaky(history: History) -> str:
    if not history.is_flaky:
        return ""
    if retried := [outcome for outcome in history.outcomes if outcome.status == "FLAKY"]:
        runs = f"{len(retried)} of {len(history.outcomes)} runs"
        return f"failed and then passed in {runs}, last in run {retried[-1].run.id}"
    failures = sum(not outcome.passed for outcome in history.outcomes)
    return f"failed {failures} of {len(history.outcomes)} runs, on and off under the same versions"


def _time_change(history: History) -> str:
    if not (change := history.time_change):
        return ""
    usual, last = change
    return f"{usual:.1f} us -> {last:.1f} us ({last / usual - 1:+.0%})"


def _print_timeline(history: History) -> None:
    print(f"\n{_name(history)}")
    previous = None
    for outcome in history.outcomes:
        time = f"{outcome.fused_us:.1f} us" if outcome.fused_us else f"{outcome.seconds:.2f} s"
        versions = _version_changes(previous, outcome.run) if previous else _versions(outcome.run)
        notes = "  ".join(filter(None, [outcome.fault, versions]))
        print(f"  {outcome.run.id}  {outcome.status:7} {time:>12}  {notes}".rstrip())
        previous = outcome.run


def _versions(run: StoredRun) -> str:
    known = [f"{name} {version}" for name, version in sorted(run.versions.items()) if version]
    return ", ".join(known) or "unknown versions"


def _version_changes(earlier: StoredRun, later: StoredRun) -> str:
    pairs = {
        name: (earlier.versions.get(name), later.versions.get(name))
        for name in {*earlier.versions, *later.versions}
    }
    return ", ".join(f"{name} {old} -> {new}" for name, (old, new) in sorted(pairs.items()) if old != new)
