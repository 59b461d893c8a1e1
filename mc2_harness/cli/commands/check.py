"""Validates every sheet of some workbooks, without starting a rank."""

import argparse
from pathlib import Path

from mc2_harness.cli.declarations import add_scope_flags, declared_operators
from mc2_harness.cli.flags import add_plugin_flag
from mc2_harness.engine.collector import without_collector
from mc2_harness.results.exit_status import NOTHING_RAN
from mc2_harness.results.files import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", type=Path, metavar="FILE", help="workbooks, or folders of them")
    add_scope_flags(parser, ranks="for rows with an empty world_size (default: as a run would choose)")
    add_plugin_flag(parser)


@without_collector()
def run(args: argparse.Namespace) -> int:
    from mc2_harness.cases.names import operator_name
    from mc2_harness.cases.workbook import find_workbooks

    operators = declared_operators(args, map(operator_name, find_workbooks(args.paths, lambda _: True)))
    from mc2_harness.tools.check.workbooks import check_paths
    from mc2_harness.tools.generate.scope import Scope

    scope = Scope(world_size=args.world_size, chips=args.soc, cann=args.cann)
    cases = errors = warnings = 0
    for found in check_paths(args.paths, operators, scope):
        for kind, messages in (("error", found.errors), ("warning", found.warnings)):
            for message in messages:
                print(f"{kind}: {printable(message)}")
        cases += found.cases
        errors += len(found.errors)
        warnings += len(found.warnings)
    print(f"{cases} case(s) checked: {errors} error(s), {warnings} warning(s)")
    return min(errors, 1) if cases else NOTHING_RAN
