"""Runs cases on every rank against the fused kernel, and writes PASS or FAIL."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from mc2_harness import __version__
from mc2_harness.cli import flags
from mc2_harness.errors import InputError
from mc2_harness.results.record import SuitePart


def _suite_part(text: str) -> SuitePart:
    if not (found := re.fullmatch(r"(\w+):(\d{1,4})/(\d{1,4}):(\d{1,6})/(\d{1,6})", text)):
        raise argparse.ArgumentTypeError(f"expected what `mc2-test plan` wrote, not {text!r}")
    return SuitePart.model_validate(dict(zip(SuitePart.model_fields, found.groups(), strict=True)))


def on_refusal(words: Sequence[str], error: InputError) -> None:
    from mc2_harness.cli.refusal import record_refusal

    record_refusal(words, error)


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
    add("--label", metavar="TEXT", help="names the build under test, such as its commit")
    add("--suite-part", type=_suite_part, help="written by `plan`, so that `report` can tell what is missing")
    add("--junit", type=Path, metavar="FILE", help="also write JUnit XML")


def run(args: argparse.Namespace) -> int:
    from mc2_harness.cli.console import SweepConsole
    from mc2_harness.engine.run import run_sweep

    try:
        config = flags.config_of(args)
    except InputError as error:
        on_refusal(args.command, error)
        raise
    return run_sweep(config, SweepConsole(config))
