"""Judges the kernel on saved tensors: those of mc2_harness.capture, or those that a failed case kept."""

import argparse
from dataclasses import replace
from pathlib import Path

from mc2_harness.cases.choosing import spans_in
from mc2_harness.cli import flags, sweep
from mc2_harness.engine.config import RunConfig
from mc2_harness.errors import InputError

on_refusal = sweep.on_refusal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, metavar="DIR", help="the folder of a capture, a failed case or a run"
    )
    flags.add_choosing_flags(parser)
    flags.add_plugin_flag(parser)
    flags.add_check_flags(parser, draws_data=False)
    flags.add_rank_flags(parser)
    sweep.add_prompt_flags(parser)
    sweep.add_unattended_flags(parser)


def _config_of(args: argparse.Namespace) -> RunConfig:
    from mc2_harness.cli.rerun import only_failed
    from mc2_harness.results.store import load_run
    from mc2_harness.tools.replay.source import ReplaySource

    # A run's link `latest` moves on as soon as this run begins.
    folder = args.folder.resolve() if "latest" in args.folder.parts else args.folder
    source = ReplaySource(folder, spans_in(args.cases))
    config = replace(flags.config_of(args), source=source, command=("replay", *args.command))
    if config.scene.purpose not in ("precision", "determinism") or not config.scene.calls_kernel:
        raise InputError(
            f"replay needs a scene that judges the kernel's result, such as npu, not {args.scene}"
        )
    return config if args.rerun_failed is None else only_failed(config, load_run(args.rerun_failed, args.out))


def run(args: argparse.Namespace) -> int:
    return sweep.run(args, _config_of)
