"""Writes workbooks from profiles (kernel_details, op_summary), models (config.json) or ATK's cases."""

import argparse
from pathlib import Path

from mc2_harness.cli import flags
from mc2_harness.cli.declarations import declared_operators
from mc2_harness.cli.terminal import warn
from mc2_harness.errors import InputError
from mc2_harness.results.exit_status import FAILED, NOTHING_RAN, PASSED
from mc2_harness.results.files import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE")
    add("--out", type=Path, default=Path(), metavar="DIR", help="where the workbooks go (default: here)")
    add("--world_size", type=flags.rank_count, help="the number of ranks, where a file does not show it")
    add("--csv", action="store_true", help="write .csv files in place of .xlsx")
    add("--force", action="store_true", help="replace workbooks that exist")
    add = parser.add_argument_group("models").add_argument
    add("--tp", type=flags.rank_count, help="ranks that share a dense layer (default: --world_size)")
    add("--ep", type=flags.rank_count, help="ranks that share the experts (default: --world_size)")
    tokens = "in one step, on all ranks together (default: 96 4096)"
    add("--tokens", nargs=2, type=flags.count, default=(96, 4096), metavar=("DECODE", "PREFILL"), help=tokens)
    parser.set_defaults(plugin=[])


def run(args: argparse.Namespace) -> int:
    if 0 in args.tokens:
        raise InputError("--tokens: a step needs at least one token")
    declared_operators(args)
    from mc2_harness.cases.names import FIRST_SHEET
    from mc2_harness.cases.writer import write_workbook
    from mc2_harness.tools.importers.files import Sizes, Workbooks, import_file

    books, status = Workbooks(), PASSED
    for path in dict.fromkeys(args.files):
        try:
            cases, about = import_file(path, Sizes(args.world_size, args.tp, args.ep, args.tokens))
        except InputError as error:
            print(f"error: {printable(str(error))}")
            status = FAILED
            continue
        kept = sum(case.row is not None for case in cases)
        print(printable(f"{path}: {kept} of {len(cases)} case(s)" + f"; {about}" * bool(kept)))
        for case in cases:
            facts = [f"{case.calls} call(s)"] * bool(case.calls)
            facts += [f"{case.microseconds:,.1f} us"] * bool(case.microseconds)
            name = books.add(case) if case.row else f"NOT IMPORTED {case.label}"
            print(printable(f"  {name}: {'; '.join([*facts, *case.notes]) or 'as it is'}"))
        status = status if kept else FAILED
    paths = {op: args.out / f"{op.name}.{'csv' if args.csv else 'xlsx'}" for op in books.rows}
    if not args.force and (existing := [str(path) for path in paths.values() if path.exists()]):
        raise InputError(
            f"nothing is written: {', '.join(existing)} would be replaced. Give --force or another --out"
        )
    for op, path in paths.items():
        write_workbook(path, {FIRST_SHEET: list(books.rows[op].values())}, op)
        if (twin := path.with_suffix(".xlsx" if args.csv else ".csv")).exists():
            warn(f"{twin} is in the folder too, and a sweep of the folder runs both")
        print(printable(f"wrote {len(books.rows[op])} case(s) to {path}"))
    return status if paths else NOTHING_RAN
