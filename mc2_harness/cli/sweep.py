"""Runs cases on every rank against the fused kernel, and writes PASS or FAIL."""

import argparse
from pathlib import Path

from mc2_harness import __version__
from mc2_harness.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--version", action="version", version=f"mc2-test {__version__}")
    flags.add_case_flags(parser)
    flags.add_check_flags(parser)
    flags.add_performance_flags(parser)
    flags.add_rank_flags(parser)
    add = parser.add_argument_group("unattended runs").add_argument
    add(
        "--resume",
        nargs="?",
        choices=("unfinished", "failed"),
        const="unfinished",
        help="continue the newest run of this command; `failed` also reruns what did not pass",
    )
    add("--mix", **flags.SWITCH, help="1: shuffle the cases, as several workbooks always are")
    add("--shard", type=flags.shard, metavar="I/N", help="part I, from 0, of N parts of about equal cost")
    add("--fail-on-skip", action="store_true", help="a skipped case gives exit status 1")
    add("--junit", type=Path, metavar="FILE", help="also write JUnit XML")


def run(args: argparse.Namespace) -> int:
    from mc2_harness.cli.console import SweepConsole
    from mc2_harness.engine.run import run_sweep

    config = flags.config_of(args)
    return run_sweep(config, SweepConsole(config))
