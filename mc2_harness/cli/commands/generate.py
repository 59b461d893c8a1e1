"""Writes a workbook of legal cases: pairs of options, kinds of data, limits, and then cases at random."""

import argparse
import math
from pathlib import Path

from mc2_harness.cli import flags
from mc2_harness.cli.declarations import add_scope_flags, declared_operators
from mc2_harness.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("op", metavar="OP", help="an operator, as `mc2-test ops` lists them")
    add("--count", type=flags.count, default=100, metavar="N", help="how many cases (default: 100)")
    add("--seed", type=flags.count, default=0, help="another seed gives other cases (default: 0)")
    add_scope_flags(parser, ranks="default: an empty cell, with sizes that fit 2, 4, 8 and 16 ranks")
    add("--budget", type=float, metavar="MB", help="a rank's inputs and outputs (default: 16, or 48 if tall)")
    add("--xlsx-out", type=Path, metavar="FILE", help="an .xlsx or .csv file (default: OP.generated.xlsx)")
    add("--csv", action="store_true", help="write OP.generated.csv")
    add("--force", action="store_true", help="replace the file if it exists")
    flags.add_plugin_flag(parser)


def run(args: argparse.Namespace) -> int:
    from mc2_harness.cases.workbook import operator_name
    from mc2_harness.cases.writer import write_workbook
    from mc2_harness.cases.xlsx import MAX_ROWS

    if not 0 < args.count < MAX_ROWS:
        raise InputError(f"--count {args.count}: a sheet holds 1 to {MAX_ROWS - 1:,} cases")
    if args.budget is not None and not 0 < args.budget < math.inf:
        raise InputError(f"--budget {args.budget:g}: expected a positive number of megabytes")
    operators = declared_operators(args, [args.op])
    from mc2_harness.op_interface.loading import operator_called
    from mc2_harness.op_interface.objections import why_absent
    from mc2_harness.tools.generate.draws import generate
    from mc2_harness.tools.generate.scope import TALL_CASE_MB, Scope

    op = operator_called(args.op, operators)
    budgets = {"budget_mb": args.budget} if args.budget else {"tall_budget_mb": TALL_CASE_MB}
    scope = Scope(world_size=args.world_size, chips=args.soc, cann=args.cann, **budgets)
    targets = scope.targets(op)
    if args.soc and (absence := why_absent(op, targets[0])):
        raise InputError(f"{absence}; see `mc2-test ops {op.name}`")
    documented = [sizes for chip, sizes in op.chips.items() if any(each.family == chip for each in targets)]
    if (
        op.chips
        and args.world_size
        and not op.uses_groups
        and not any(args.world_size in sizes for sizes in documented)
    ):
        raise InputError(
            f"{op.name} is not documented for {args.world_size} ranks; see `mc2-test ops {op.name}`"
        )
    path = args.xlsx_out or Path(f"{op.name}.generated.{'csv' if args.csv else 'xlsx'}")
    if args.csv and path.suffix.lower() != ".csv":
        raise InputError(f"--csv contradicts --xlsx-out {path}")
    if operator_name(path) != op.name or path.suffix.lower() not in (".xlsx", ".csv"):
        raise InputError(f"{path}: a workbook is named after its operator, such as {op.name}.mine.xlsx")
    if path.exists() and not args.force:
        raise InputError(f"{path} exists: give another --xlsx-out, or --force to replace it")
    cases = generate(op, args.count, scope, args.seed)
    write_workbook(path, {"Sheet1": cases}, op)
    print(f"wrote {len(cases)} case(s) to {path}")
    return 0
