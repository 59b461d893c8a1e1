"""Lists the operators and their chips, or one operator's limits and columns."""

import argparse
from collections.abc import Sequence

from mc2_harness.cli.declarations import declared_operators
from mc2_harness.cli.flags import add_plugin_flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", nargs="?", metavar="OP", help="the operator to describe")
    add_plugin_flag(parser)


def run(args: argparse.Namespace) -> int:
    operators = declared_operators(args, [args.op] if args.op else [])
    from mc2_harness.cases.columns import list_columns
    from mc2_harness.op_interface.loading import operator_called
    from mc2_harness.tools.catalogue.facts import facts, meaning, signatures, summary, when_empty

    if args.op is None:
        _print_aligned([(name, " ".join(op.chips) or "any", summary(op)) for name, op in operators.items()])
        return 0
    op = operator_called(args.op, operators)
    print(f"{op.name}: {summary(op)}\n")
    _print_aligned([*facts(op).items(), *(("Signature", each) for each in signatures(op))])
    print()
    columns = [(column.name, when_empty(column), meaning(column)) for column in list_columns(op)]
    _print_aligned([("Column", "When empty", "Meaning"), *columns])
    return 0


def _print_aligned(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
