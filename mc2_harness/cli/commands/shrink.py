"""Finds the smallest case with the same failure, and writes a workbook and a script that reproduce it."""

import argparse

from mc2_harness.cli import flags
from mc2_harness.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--time-budget",
        dest="search_seconds",
        type=flags.seconds,
        default=300.0,
        metavar="SECONDS",
        help="the time for the search (default: 300)",
    )
    flags.add_case_flags(parser)
    flags.add_check_flags(parser)
    flags.add_rank_flags(parser)


def run(args: argparse.Namespace) -> int:
    config = flags.config_of(args)
    if config.scene.purpose != "precision" or not config.scene.calls_kernel:
        raise InputError(
            f"shrink needs a scene that judges the kernel's result, such as npu, not {config.scene.name}"
        )
    config.import_torch()
    from mc2_harness.cli.shrink_run import shrink

    return shrink(config, args.search_seconds)
