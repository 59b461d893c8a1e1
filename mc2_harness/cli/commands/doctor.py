"""Checks the install, the cards and this tool on a server, and writes an archive to send with a question."""

import argparse

from mc2_harness.cli import flags
from mc2_harness.errors import InputError

# With the start and the archive, this stays under ten minutes.
TIME_BUDGET_SECONDS = 540.0
TIMEOUT_SECONDS = 60.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="OP", help="default: every operator")
    add("--steps", nargs="+", default=[], metavar="STEP", help="only these, and the steps that they need")
    budget = f"the time for all steps together (default: {TIME_BUDGET_SECONDS:g})"
    add(
        "--time-budget",
        dest="budget",
        type=flags.seconds,
        default=TIME_BUDGET_SECONDS,
        metavar="SECONDS",
        help=budget,
    )
    flags.add_plugin_flag(parser)
    flags.add_rank_flags(parser, timeout=TIMEOUT_SECONDS)


def run(args: argparse.Namespace) -> int:
    from mc2_harness.cli.doctor_run import examine
    from mc2_harness.tools.doctor.steps import chosen_steps

    config = flags.config_of(args)
    if config.topology.fixed_world_size:
        raise InputError("doctor starts its own ranks on one server: use no torchrun and no --server_num")
    if config.kernels and not args.names:
        raise InputError("--kernels needs the names of the operators that call those kernels")
    return examine(
        config, tuple(dict.fromkeys(args.names)), chosen_steps(args.steps, config.device), args.budget
    )
