"""Writes the shipped workbooks (excel/ for 910B and 910C, david_excel/ for 910D) and CANN's known defects."""

import argparse
from collections import Counter
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from mc2_harness.cli.declarations import declared_operators
from mc2_harness.cli.flags import add_plugin_flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), metavar="DIR", help="default: here")
    parser.add_argument("--op", nargs="+", default=[], metavar="NAME", help="only these operators' workbooks")
    parser.add_argument("--force", action="store_true", help="also replace files that differ")
    parser.add_argument("--csv", action="store_true", help="write .csv files in place of .xlsx")
    add_plugin_flag(parser)


def run(args: argparse.Namespace) -> int:
    operators = declared_operators(args, args.op)
    from mc2_harness.op_interface.loading import operator_called
    from mc2_harness.tools.generate.shipped import Shipped, ShippedWaivers, shipped_workbooks

    chosen = {name: operator_called(name, operators) for name in args.op or operators}
    counts: Counter[str] = Counter()
    files: Iterable[Shipped | ShippedWaivers] = chain(
        shipped_workbooks(chosen, args.folder, ".csv" if args.csv else ".xlsx"), [ShippedWaivers(args.folder)]
    )
    for shipped in files:
        if shipped.is_current():
            counts["up to date"] += 1
        elif shipped.path.exists() and not args.force:
            counts["kept"] += 1
            print(f"kept {shipped.path}: it differs from the shipped one, and only --force replaces it")
        else:
            shipped.write()
            counts["written"] += 1
            print(f"wrote {shipped.path}")
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return 0
