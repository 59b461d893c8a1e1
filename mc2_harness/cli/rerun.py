"""--rerun-failed: finds the earlier run, and takes over its flags."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from mc2_harness.cli import flags
from mc2_harness.engine.config import RunConfig
from mc2_harness.engine.rerun import FailedCases
from mc2_harness.errors import InputError
from mc2_harness.results.store import Run, load_run

# The flags that say what is tested. Those about servers, output and the build's label belong to one run.
_LISTS = ("xlsx", "sheet", "cases")
_VALUES = (
    *("op", "ep", "tp", "scene", "standard", "stress", "weight_same", "time_budget"),
    *("data", "subgroups", "arithmetic", "seed", "repeat", "given_cases"),
    *("device", "soc", "kernels", "timeout", "waivers"),
)
_HYPHENATED = {"time_budget": "--time-budget", "given_cases": "--given-cases"}

Parse = Callable[[Sequence[str]], argparse.Namespace]


def config_of_rerun(args: argparse.Namespace, parse: Parse) -> RunConfig:
    """With no --xlsx or --op, the earlier run's flags apply, unless they are given again."""
    earlier = load_run(args.rerun_failed, args.out)
    if not flags.names_cases(args):
        args = parse([*_flags_of(earlier, parse, args), *args.command])
    return only_failed(flags.config_of(args), earlier)


def only_failed(config: RunConfig, earlier: Run) -> RunConfig:
    if config.shard or config.suite_part:
        raise InputError(
            "--rerun-failed runs every failed case of one run, so it takes no shard and no suite"
        )
    assert config.source is not None
    return replace(config, source=FailedCases(config.source, earlier), rerun_of=earlier.info.id)


def _flags_of(run: Run, parse: Parse, given: argparse.Namespace) -> Iterator[str]:
    info, defaults = run.info, parse([])
    try:
        old = parse(info.command[1:])
    except InputError:
        old = defaults
    if info.command[1:2] == ["replay"]:
        raise InputError(f"run {info.id} is a replay: add --rerun-failed to its own command")
    if not flags.names_cases(old):
        raise InputError(
            f"--rerun-failed: run {info.id} does not say where its cases are: give --xlsx or --op"
        )
    for name in _LISTS:
        if (values := getattr(old, name)) and not getattr(given, name):
            yield from (f"--{name}", *map(str, values))
    for words in old.set:
        yield from ("--set", *words)
    for plugin in old.plugin:
        yield from ("--plugin", plugin)
    for name in _VALUES:
        if (value := getattr(old, name)) != getattr(defaults, name):
            yield from (_HYPHENATED.get(name, f"--{name}"), str(value))
    # The largest case may have decided it, and may not be among those that failed.
    if info.world_size:
        yield from ("--world_size", str(info.world_size))
