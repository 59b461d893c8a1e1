"""The operators, for commands that read their declarations and start no rank."""

import argparse
from collections.abc import Iterable
from typing import TYPE_CHECKING

from mc2_harness.cli.flags import rank_count
from mc2_harness.cli.terminal import warn
from mc2_harness.devices.choice import CHIP_OF_MODEL, CHIPS, import_torch
from mc2_harness.op_interface.limits import release_numbers

if TYPE_CHECKING:
    from mc2_harness.op_interface.loading import Operators


def declared_operators(args: argparse.Namespace, needed: Iterable[str] = ()) -> "Operators":
    """Imports torch, without torch_npu. Import whatever needs torch only after this."""
    import_torch("cpu", "")
    from mc2_harness.op_interface.loading import load_operators

    operators = load_operators(args.plugin)
    warn_of_problems(operators, needed)
    return operators


def warn_of_problems(operators: "Operators", needed: Iterable[str]) -> None:
    """A broken plug-in is only a warning, unless the command needs it. Then the command reports it."""
    reported = set(map(operators.problem_of, needed))
    for problem in operators.problems.values():
        if problem not in reported:
            warn(problem)


def add_scope_flags(parser: argparse.ArgumentParser, ranks: str) -> None:
    """`ranks` is the help of --world_size."""
    parser.add_argument("--world_size", type=rank_count, help=ranks)
    chips = (*CHIPS, *CHIP_OF_MODEL)
    parser.add_argument("--soc", nargs=1, choices=chips, type=str.upper, default=[], help="default: any chip")
    parser.add_argument(
        "--cann", type=_release, metavar="RELEASE", help="such as 8.5.0 (default: the newest)"
    )


def _release(text: str) -> str:
    if not release_numbers(text):
        raise argparse.ArgumentTypeError(f"found {text!r}, expected a release such as 8.5.0")
    return text
