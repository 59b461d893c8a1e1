"""Runs cases on every rank against the fused kernel, and writes PASS or FAIL."""

import argparse
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from mc2_harness import __version__
from mc2_harness.cli import flags
from mc2_harness.cli.parser import Parser
from mc2_harness.engine.config import RunConfig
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
    flags.add_case_flags(parser, required=False)
    parser.add_argument("--given-cases", type=Path, help=argparse.SUPPRESS)  # For the pytest plug-in.
    flags.add_check_flags(parser)
    flags.add_performance_flags(parser)
    flags.add_rank_flags(parser)
    add = add_prompt_flags(parser).add_argument
    add("--repeat", type=flags.count, metavar="N", help="run each case N times, with consecutive seeds")
    add_unattended_flags(parser)


def add_prompt_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("debugging")
    group.add_argument("-x", "--stop-on-failure", action="store_true", help="stop at the first failure")
    group.add_argument("--show-output", action="store_true", help="show what kernels print, by rank and call")
    return group


def add_unattended_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("unattended runs").add_argument
    add(
        "--resume",
        nargs="?",
        choices=("unfinished", "failed"),
        const="unfinished",
        help="continue the newest run of this command; `failed` also reruns what did not pass",
    )
    add("--mix", **flags.SWITCH, help="1: shuffle the cases (always on with several --xlsx arguments)")
    add("--shard", type=flags.shard, metavar="I/N", help="part I, from 0, of N parts of about equal cost")
    add("--fail-on-skip", action="store_true", help="a skipped case gives exit status 1")
    add("--waivers", type=Path, metavar="FILE.toml", help="known failures, which do not make the run fail")
    add("--retries", type=flags.count, default=0, metavar="N", help="run a failed case up to N more times")
    add(
        "--rerun-failed",
        metavar="RUN",
        help="only the cases that failed in RUN. Without --xlsx or --op, RUN's flags are used too",
    )
    add("--label", metavar="TEXT", help="names the build under test, such as its commit")
    add("--suite-part", type=_suite_part, help="written by `plan`, so that `report` can tell what is missing")
    add("--junit", type=Path, metavar="FILE", help="also write JUnit XML")


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = Parser("mc2-test")
    add_arguments(parser)
    parser.set_defaults(command=tuple(words))
    return parser.parse_args(words)


def _config_of(args: argparse.Namespace) -> RunConfig:
    if args.rerun_failed is not None:
        from mc2_harness.cli.rerun import config_of_rerun

        return config_of_rerun(args, _parse)
    if not flags.names_cases(args):
        raise InputError("one of the arguments --xlsx --op is required (see mc2-test --help)")
    return flags.config_of(args)


def run(args: argparse.Namespace, config_of: Callable[[argparse.Namespace], RunConfig] = _config_of) -> int:
    from mc2_harness.cli.console import SweepConsole
    from mc2_harness.engine.run import run_sweep

    try:
        config = config_of(args)
    except InputError as error:
        on_refusal(args.command, error)
        raise
    return run_sweep(config, SweepConsole(config))
