"""Tries random shapes, modes, data and calling patterns until a case fails, and then shrinks that case."""

import argparse

from mc2_harness.cli import flags
from mc2_harness.errors import InputError

_TIMEOUT = 60.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("op", metavar="OP", help="an operator, as `mc2-test ops` lists them")
    add(
        "--time-budget",
        dest="hunt_seconds",
        type=flags.seconds,
        default=120.0,
        metavar="SECONDS",
        help="the time for running new cases and shrinking a failure (default: 120)",
    )
    add("--count", type=flags.count, metavar="N", help="stop after N cases")
    add(
        "--seed",
        dest="hunt_seed",
        metavar="SEED",
        type=flags.count,
        default=0,
        help="another seed gives another hunt (default: 0)",
    )
    flags.add_plugin_flag(parser)
    flags.add_check_flags(parser)
    flags.add_rank_flags(parser, timeout=_TIMEOUT)


def run(args: argparse.Namespace) -> int:
    config = flags.config_of(args)
    if config.scene.purpose != "precision" or not config.scene.calls_kernel:
        raise InputError(
            f"hunt needs a scene that judges the kernel's result, such as npu, not {config.scene.name}"
        )
    if args.count == 0:
        raise InputError("--count 0: a hunt needs at least one case")
    config.import_torch()
    from mc2_harness.cli.hunt_run import hunt

    return hunt(config, args.op, args.hunt_seed, args.hunt_seconds, args.count)
