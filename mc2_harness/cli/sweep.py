"""Runs a workbook's cases on every rank against the fused kernel, and writes PASS or FAIL."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from mc2_harness.cli import flags, performance
from mc2_harness.cli.collector import without_collector
from mc2_harness.errors import InputError
from mc2_harness.scenes.settings import Settings
from mc2_harness.scenes.table import SCENES, Scene, scene_called
from mc2_harness.verdict.thresholds import STANDARDS

_SWITCH: dict[str, Any] = {"type": int, "choices": (0, 1), "nargs": "?", "const": 1, "default": 0}


def add_check_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what is checked").add_argument
    add("--scene", default="npu", help=f"default: npu. One of {', '.join(SCENES)}")
    add("--standard", choices=STANDARDS, help="a named standard decides, in place of the default checks")
    add("--stress", type=flags.count, default=0, metavar="N", help="N more calls, back to back")
    add("--weight_same", **_SWITCH, help="1: equal weights on all ranks")


def with_checks(settings: Settings, args: argparse.Namespace) -> Settings:
    return replace(settings, weight_same=bool(args.weight_same), standard=args.standard, stress=args.stress)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_case_flags(parser)
    add_check_flags(parser)
    performance.add_flags(parser)
    flags.add_rank_flags(parser)
    add = parser.add_argument_group("unattended runs").add_argument
    add(
        "--resume",
        nargs="?",
        choices=("unfinished", "failed"),
        const="unfinished",
        help="continue the newest run of this command; `failed` also reruns what did not pass",
    )
    add("--mix", **_SWITCH, help="1: shuffle the cases, as several workbooks always are")
    add("--shard", type=flags.shard, metavar="I/N", help="part I, from 0, of N parts of about equal cost")
    add("--fail-on-skip", action="store_true", help="a skipped case gives exit status 1")
    add("--junit", type=Path, metavar="FILE", help="also write JUnit XML")


def run(args: argparse.Namespace) -> int:
    topology = flags.topology_of(args)
    if args.junit and topology.is_leader:
        from mc2_harness.results.junit import junit_before_run

        junit_before_run(args.junit)
    scene = scene_called(args.scene)
    performance.refuse_idle_flags(args, scene)
    _refuse_idle_checks(args, scene)
    with without_collector():
        books = flags.books_of(args, topology)
        settings = flags.choose_device(args, scene)
        from mc2_harness.cli.sweep_run import sweep
    return sweep(args, topology, with_checks(settings, args), books)


def _refuse_idle_checks(args: argparse.Namespace, scene: Scene) -> None:
    judges = scene.purpose not in ("dfx", "inputs")
    for flag, counts in (("standard", judges), ("stress", judges and scene.calls_kernel)):
        if getattr(args, flag) and not counts:
            raise InputError(f"--{flag} would do nothing in the scene {scene.name}")
