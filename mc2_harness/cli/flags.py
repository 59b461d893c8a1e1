"""Flags that several commands share, and what they turn into."""

import argparse
import math
from dataclasses import fields
from pathlib import Path
from typing import Any

from mc2_harness.cases.arithmetic import WORDS, words_in
from mc2_harness.cases.choosing import spans_in
from mc2_harness.cases.values import DATA_KINDS
from mc2_harness.cli.terminal import speaks_for_server, warn
from mc2_harness.devices.choice import CHIPS
from mc2_harness.engine.config import DEFAULT_SCENE, DEFAULT_TIMEOUT, CaseSource, RunConfig
from mc2_harness.errors import InputError
from mc2_harness.launch.topology import MOST_RANKS, Topology
from mc2_harness.results.timing import SMALLEST_EFFECT, TIME_BUDGET_SECONDS
from mc2_harness.scenes.table import SCENES, scene_called
from mc2_harness.verdict.thresholds import STANDARDS

SWITCH: dict[str, Any] = {"type": int, "choices": (0, 1), "nargs": "?", "const": 1, "default": 0}


def count(text: str) -> int:
    """A whole number, 0 or more."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, not {text!r}")
    return int(text)


def rank_count(text: str) -> int:
    if not 1 <= count(text) <= MOST_RANKS:
        raise argparse.ArgumentTypeError(f"expected 1 to {MOST_RANKS} ranks, not {text}")
    return int(text)


def shard(text: str) -> tuple[int, int]:
    index, _, parts = text.partition("/")
    if not (index.isdecimal() and parts.isdecimal() and int(index) < int(parts)):
        raise argparse.ArgumentTypeError(f"expected I/N with I from 0 to N-1, such as 0/4, not {text!r}")
    return int(index), int(parts)


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number of seconds, not {text}")
    return float(text)


def share_from_percentage(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive percentage, not {text}")
    return float(text) / 100


def add_plugin_flag(parser: argparse._ActionsContainer) -> None:
    meaning = "a Python file or module that registers operators; may be repeated"
    parser.add_argument("--plugin", action="append", default=[], metavar="FILE.py|MODULE", help=meaning)


class _LastCounts(argparse.Action):
    """As argparse does, but it says so: the first value would choose cases that then do not run."""

    def __call__(
        self, parser: object, namespace: argparse.Namespace, value: Any, flag: object = None
    ) -> None:
        if getattr(namespace, self.dest) not in (self.default, value) and speaks_for_server():
            warn(f"{flag} is given twice, and only the last counts")
        setattr(namespace, self.dest, value)


def add_choosing_flags(parser: argparse._ActionsContainer) -> None:
    add = parser.add_argument
    numbers = "one case, the first and the last, or a list such as 1,4-5"
    add("--cases", "--num", nargs="+", action=_LastCounts, default=[], metavar="N", help=numbers)
    names = "only the cases whose names equal or contain this pattern"
    add("-k", "--grep", action=_LastCounts, metavar="REGEX", help=names)


def add_case_flags(parser: argparse.ArgumentParser, required: bool = True) -> None:
    group = parser.add_argument_group("cases")
    add = group.add_argument
    source = group.add_mutually_exclusive_group(required=required).add_argument
    source(
        "--xlsx", nargs="+", type=Path, metavar="FILE", help="workbooks (.xlsx or .csv), or folders of them"
    )
    source("--op", metavar="NAME", help="an operator, with no workbook: its own cases, or those of --set")
    add(
        "--set",
        nargs="+",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="parameters or columns of --op; may be repeated. Lists such as n=64,128 run in every "
        "combination. m=16..4096 means 16, 32, 64 and so on",
    )
    add_plugin_flag(group)
    add("--sheet", nargs="+", action=_LastCounts, default=[], metavar="NAME", help="default: the first sheet")
    add_choosing_flags(group)
    add("--seed", type=count, metavar="N", help="the seed of the data, in place of each case's own")
    add("--ep", type=count, default=0, help="ranks in each expert-parallel group; needs --tp")
    add("--tp", type=count, default=0, help="ranks in each tensor-parallel group; needs --ep")


class _AddWords(argparse.Action):
    def __call__(
        self, parser: object, namespace: argparse.Namespace, words: Any, flag: object = None
    ) -> None:
        try:
            namespace.arithmetic = ",".join(words_in(",".join([namespace.arithmetic or "", *words])))
        except ValueError as error:
            raise argparse.ArgumentError(self, str(error)) from None


def add_check_flags(parser: argparse.ArgumentParser, draws_data: bool = True) -> None:
    add = parser.add_argument_group("what is checked").add_argument
    add(
        "--scene",
        default=DEFAULT_SCENE,
        help=f"the kind of test, on either device (default: {DEFAULT_SCENE}). One of {', '.join(SCENES)}",
    )
    add("--standard", choices=STANDARDS, help="judge by this standard, in place of the default checks")
    add("--stress", type=count, default=0, metavar="N", help="N more calls without a pause, to find races")
    if draws_data:
        add("--weight_same", **SWITCH, help="1: equal weights on all ranks")
        add("--data", choices=DATA_KINDS, help="the kind of input data, in place of each case's own")
        add("--subgroups", type=rank_count, metavar="N", help="N groups of ranks each run the case")
    add(
        "--arithmetic",
        nargs="+",
        action=_AddWords,
        metavar="WORD",
        help=f"the kernel's design: {', '.join(WORDS)}",
    )


def add_performance_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("scenes performance and one_hccl")
    budget = f"the time for measuring one case (default: {TIME_BUDGET_SECONDS:g})"
    group.add_argument("--time-budget", type=seconds, metavar="SECONDS", help=budget)
    group.add_argument("--baseline", metavar="RUN", help="a case slower than in RUN gives exit status 1")
    add_smallest_effect(group)


def add_smallest_effect(parser: argparse._ActionsContainer) -> None:
    meaning = f"the least change in time that counts (default: {100 * SMALLEST_EFFECT:g})"
    parser.add_argument("--smallest-effect", type=share_from_percentage, metavar="PERCENT", help=meaning)


def add_rank_flags(
    parser: argparse.ArgumentParser,
    unit: str = "case",
    kernels: bool = True,
    timeout: float = DEFAULT_TIMEOUT,
) -> None:
    add = parser.add_argument_group("ranks").add_argument
    add(
        "--device",
        choices=("auto", "npu", "cpu"),
        default="auto",
        help="auto: npu if any Ascend software or card is found",
    )
    add(
        "--world_size",
        type=rank_count,
        help="number of ranks under plain python (default: the largest world_size cell, or 8)",
    )
    add("--soc", choices=CHIPS, type=str.upper, help="the chip; a detected one overrides it")
    if kernels:
        add(
            "--kernels",
            type=Path,
            metavar="FILE.py",
            help="a Python file whose functions replace torch_npu's functions of the same name",
        )
    add(
        "--timeout",
        type=seconds,
        default=timeout,
        metavar="SECONDS",
        help=f"per {unit} (default: {timeout:g})",
    )
    add("--out", type=Path, default=Path(), metavar="DIR", help="where every output goes (default: here)")

    add = parser.add_argument_group("several servers").add_argument
    add("--server_num", type=count, default=1, help="how many servers there are")
    add("--server_index", type=count, default=0, help="this server's number, from 0")
    add("--dev_num", type=count, default=0, help="ranks on each server")
    add("--master_ip", help="the address of server 0")
    add("--master_port", type=count, help="its port (default: 50001)")


def topology_of(args: argparse.Namespace) -> Topology:
    return Topology.detect(args.server_num, args.server_index, args.dev_num, args.master_ip, args.master_port)


def config_of(args: argparse.Namespace) -> RunConfig:
    """Settings for which the command has no flag keep their defaults."""
    given = {field.name: getattr(args, field.name) for field in fields(RunConfig) if field.name in args}
    given["scene"] = scene_called(given.get("scene", DEFAULT_SCENE))
    return RunConfig(
        **given,
        source=_source_of(args) if "xlsx" in args else None,
        plugins=tuple(getattr(args, "plugin", ())),
        topology=topology_of(args),
        requested_device=args.device,
    )


def names_cases(args: argparse.Namespace) -> bool:
    return bool(args.xlsx or args.op is not None or args.given_cases)


def _source_of(args: argparse.Namespace) -> CaseSource:
    from mc2_harness.engine.books import WorkbookSource
    from mc2_harness.tools.generate.operator_source import OperatorSource

    if given := getattr(args, "given_cases", None):
        from mc2_harness.tools.pytest_cases.source import WantedSource

        return WantedSource(given)
    sheets, spans = tuple(args.sheet), spans_in(args.cases)
    if args.op is not None:
        return OperatorSource(args.op, tuple(map(tuple, args.set)), sheets, spans)
    if args.set:
        raise InputError("--set needs --op in place of --xlsx")
    return WorkbookSource(tuple(args.xlsx), sheets, spans)
