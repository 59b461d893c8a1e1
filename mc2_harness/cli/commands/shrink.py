"""Finds the smallest case that fails as a given one does, and writes a workbook and a script that show it."""

import argparse
from dataclasses import replace

from mc2_harness.cli import flags
from mc2_harness.cli.sweep import add_check_flags, with_checks
from mc2_harness.errors import InputError
from mc2_harness.scenes.table import scene_called


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--time-budget", type=flags.seconds, default=300.0, metavar="SECONDS", help="to search (default: 300)"
    )
    flags.add_case_flags(parser)
    add_check_flags(parser)
    flags.add_rank_flags(parser)
    parser.set_defaults(shard=None)


def run(args: argparse.Namespace) -> int:
    scene, topology = scene_called(args.scene), flags.topology_of(args)
    if scene.purpose != "precision" or not scene.calls_kernel:
        raise InputError(
            f"shrink needs a scene that judges the kernel's result, such as npu, not {scene.name}"
        )
    # The cpu scenes would also save every candidate's files.
    settings = with_checks(flags.choose_device(args, replace(scene, action="precision.ranks")), args)
    from mc2_harness.cli.shrink_run import shrink

    return shrink(args, topology, settings)
