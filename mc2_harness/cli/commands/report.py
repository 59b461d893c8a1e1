"""Merges runs or shards into one HTML page, a JUnit file, or workbooks with the results beside the rows."""

import argparse
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from mc2_harness.engine.collector import without_collector
from mc2_harness.errors import InputError
from mc2_harness.results.exit_status import FAILED, PASSED
from mc2_harness.results.files import printable
from mc2_harness.scenes.performance.text import describe_slow_ranks

if TYPE_CHECKING:
    from mc2_harness.results.report.merge import Merged


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="*", metavar="RUN", help="a run's id or folder, or an --out folder (default: latest)")
    add("--baseline", nargs="+", default=[], metavar="RUN", help="earlier runs to compare with")
    add("--html", type=Path, metavar="FILE", help="the page (default, with no other output: DIR/report.html)")
    add("--xlsx-out", type=Path, metavar="PATH", help="a copy of the workbook; a folder for several")
    add("--junit", type=Path, metavar="FILE", help="the results as JUnit XML")
    add(
        "--gate",
        choices=("all", "new"),
        help="exit status 1 for all failures, or only those new since --baseline; always for missing results",
    )
    add("--waivers", type=Path, metavar="FILE.toml", help="known failures, in place of the runs' own waivers")
    add("--out", type=Path, default=Path(), metavar="DIR", help="the folder that holds runs/ (default: .)")


@without_collector()
def run(args: argparse.Namespace) -> int:
    from mc2_harness.results.curves import describe_curves
    from mc2_harness.results.junit import junit_before_run, write_junit
    from mc2_harness.results.pages.headline import tally
    from mc2_harness.results.pages.night import write_html
    from mc2_harness.results.report.merge import NEWS, merge
    from mc2_harness.results.store import LATEST, load_runs
    from mc2_harness.results.waiver_file import read_waivers

    if args.gate == "new" and not args.baseline:
        raise InputError("--gate new needs --baseline")
    if args.junit:
        junit_before_run(args.junit, "The report could not be made: see the command's output.")
    runs, baseline = load_runs(args.runs or [LATEST], args.out), load_runs(args.baseline, args.out)
    merged = merge(runs, baseline, waivers=read_waivers(args.waivers) if args.waivers else None)
    for warning in merged.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    for target in sorted({entry.target for entry in merged.entries}):
        entries = [entry for entry in merged.entries if entry.target == target]
        counts = Counter(entry.status for entry in entries)
        news = tally(entries)
        totals = ", ".join(f"{count} {status}" for status, count in counts.most_common())
        print("; ".join([f"{target}: {totals}", *(f"{kind}: {news[kind]}" for kind in NEWS if news[kind])]))
        curves = [curve for curve, on in merged.curves if on[0].target == target]
        for line in (*describe_curves(curves), *describe_slow_ranks(entry.record for entry in entries)):
            print(f"  {line}")
    _list_known_failures(merged)

    if args.html or not (args.junit or args.xlsx_out):
        page = args.html or args.out / "report.html"
        write_html(merged, page)
        print(f"wrote {page}")
    if args.junit:
        write_junit(merged, args.junit)
        print(f"wrote {args.junit}")
    if args.xlsx_out:
        from mc2_harness.results.report.workbook import write_annotated_workbook

        for copy in write_annotated_workbook(merged.entries, args.xlsx_out):
            print(f"wrote {copy}")
    return _gate(merged, only_new=args.gate == "new") if args.gate else PASSED


def _list_known_failures(merged: "Merged") -> None:
    for entry in merged.entries:
        record = entry.record
        name = f"{record.op}  {record.case_name}  ({record.scene} on {entry.target})"
        if record.is_flaky:
            print(printable(f"flaky: {name}"))
        if record.waiver:
            print(printable(f"waived: {name}  {record.waiver}"))


def _gate(merged: "Merged", only_new: bool) -> int:
    red = [entry for entry in merged.entries if (entry.is_newly_red if only_new else entry.is_red)]
    for entry in red:
        record = entry.record
        verdict = "FLAKY" if record.is_flaky else "SLOWER" if entry.regressed else record.status.value
        print(
            printable(f"gate: {verdict}  {record.op}  {record.case_name}  ({record.scene} on {entry.target})")
        )
    if not (red or merged.gaps or merged.outdated_waivers):
        print("the gate passes")
        return PASSED
    print(
        f"the gate fails: {len(red)} {'newly ' * only_new}red case(s), "
        + f"{len(merged.gaps)} gap(s) in the results"
        + f", {len(merged.outdated_waivers)} outdated waiver(s)" * bool(merged.outdated_waivers)
    )
    return FAILED
