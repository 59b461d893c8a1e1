"""Checks operators themselves: what they declare, and that a few of their cases pass in each scene."""

import argparse
import tempfile
from pathlib import Path

from mc2_harness.cli import flags
from mc2_harness.cli.declarations import warn_of_problems
from mc2_harness.errors import InputError
from mc2_harness.results.files import printable, writing
from mc2_harness.scenes.table import scene_called

DEFAULT_SCENES = ("npu", "determin")
_PROBLEMS_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="OP", help="default: those of --plugin, or else every operator")
    scenes = f"default: {' '.join(DEFAULT_SCENES)}. With no name after it, no rank starts"
    add("--scenes", nargs="*", default=DEFAULT_SCENES, metavar="SCENE", help=scenes)
    flags.add_plugin_flag(parser)
    flags.add_rank_flags(parser)


def run(args: argparse.Namespace) -> int:
    config, scenes = flags.config_of(args), [scene_called(name) for name in args.scenes]
    if config.topology.fixed_world_size:
        raise InputError("conform starts its own ranks on one server: use no torchrun and no --server_num")
    if config.kernels and not any(scene.calls_kernel for scene in scenes):
        raise InputError("--kernels would do nothing in these scenes")
    operators = config.operators
    from mc2_harness.tools.conformance.suite import conform

    warn_of_problems(operators, args.names or operators.problems)
    with writing(config.out):
        config.out.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="conform-", dir=config.out))
    try:
        problems = conform(args.names, scenes, config, folder)
    finally:
        if not any(folder.iterdir()):
            folder.rmdir()
    for name, own in problems.items():
        print(f"{name}: {f'{len(own)} problem(s)' if own else 'ok'}")
        for line in (line for problem in own[:_PROBLEMS_SHOWN] for line in problem.splitlines()):
            print(f"  {printable(line)}")
    where = f"in {', '.join(args.scenes)} on the {config.device} device" if scenes else "with no case run"
    print(f"{sum(not own for own in problems.values())} of {len(problems)} operator(s) conform, {where}")
    if folder.exists():
        print(f"workbooks and records: {folder}")
    return int(any(problems.values()))
