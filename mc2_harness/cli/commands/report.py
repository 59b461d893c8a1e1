"""Merges runs or shards into one HTML page, a JUnit file, or workbooks with the results beside the rows."""

import argparse
import sys
from collections import Counter
from pathlib import Path

from mc2_harness.engine.collector import without_collector


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="*", metavar="RUN", help="a run's id or folder, or an --out folder (default: latest)")
    add("--baseline", nargs="+", default=[], metavar="RUN", help="earlier runs to compare with")
    add("--html", type=Path, metavar="FILE", help="the page (default, with no other output: DIR/report.html)")
    add("--xlsx-out", type=Path, metavar="PATH", help="a copy of the workbook; a folder for several")
    add("--junit", type=Path, metavar="FILE", help="the results as JUnit XML")
    add("--out", type=Path, default=Path(), metavar="DIR", help="the folder that holds runs/ (default: .)")


@without_collector()
def run(args: argparse.Namespace) -> int:
    from mc2_harness.results.junit import write_junit
    from mc2_harness.results.report.merge import NEWS, merge
    from mc2_harness.results.report.page import write_html
    from mc2_harness.results.store import LATEST, load_run

    merged = merge(
        [load_run(name, args.out) for name in args.runs or [LATEST]],
        [load_run(name, args.out) for name in args.baseline],
    )
    for warning in merged.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    for target in sorted({entry.target for entry in merged.entries}):
        entries = [entry for entry in merged.entries if entry.target == target]
        counts = Counter(entry.record.status.value for entry in entries)
        news = Counter(entry.news for entry in entries)
        totals = ", ".join(f"{count} {status}" for status, count in counts.most_common())
        print("; ".join([f"{target}: {totals}", *(f"{kind}: {news[kind]}" for kind in NEWS if news[kind])]))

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
    return 0
