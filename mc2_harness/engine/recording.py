"""Opens and closes a run's record, and says which runs and servers are doing the same work."""

import platform
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from mc2_harness import __version__
from mc2_harness.cases.case import Case
from mc2_harness.devices.choice import sign_of_ascend
from mc2_harness.engine.build import Watcher, first_change, setup_of, versions_of, watching
from mc2_harness.engine.config import RunConfig
from mc2_harness.engine.known_failures import waivers_of
from mc2_harness.engine.listener import Listener
from mc2_harness.errors import InputError
from mc2_harness.results.csv_files import CsvFiles
from mc2_harness.results.exit_status import INTERRUPTED, NOTHING_RAN
from mc2_harness.results.junit import junit_before_run, junit_of_run
from mc2_harness.results.plans import digest_of
from mc2_harness.results.record import RunInfo
from mc2_harness.results.run_writer import RunWriter
from mc2_harness.results.store import RUNS


@contextmanager
def recording(config: RunConfig, listener: Listener) -> Iterator[tuple[RunWriter, Watcher]]:
    """The record exists before anything slow can fail, so an earlier run is never taken for this one."""
    if config.junit:
        junit_before_run(config.junit)
    with _open(config, listener) as run, junit_of_run(run.folder, config.junit):
        try:
            run.update(waivers=waivers_of(config))
            with watching(run, config) as watcher:
                yield run, watcher
        except (InputError, KeyboardInterrupt) as error:
            with suppress(InputError):  # the disk may be the cause
                status = NOTHING_RAN if isinstance(error, InputError) else INTERRUPTED
                run.update(exit_status=status, error=str(error))
            raise


def _open(config: RunConfig, listener: Listener) -> RunWriter:
    info = _info(config)
    csv_files = CsvFiles(config.out, cpu_apart=sign_of_ascend(config.soc) is not None, legacy_stems={})
    if not config.resume:
        return RunWriter.create(config.out, info, csv_files)
    reason = f"no earlier run of this command in {config.out / RUNS} can be resumed"

    def is_same_build(folder: Path, earlier: RunInfo) -> bool:
        nonlocal reason
        if change := first_change(folder, earlier, info):
            reason = f"run {earlier.id} cannot be resumed because {change}"
        return not change

    run = RunWriter.resume(config.out, info, csv_files, is_same_build)
    if run.resumed:
        run.update(suite=config.suite_part)
    else:
        listener.warn(f"{reason}, so a new run starts")
    return run


def all_shards_digest(cases: Iterable[Case], world_size: int) -> str:
    """The same on every server, whatever its paths."""
    return _digest([world_size, sorted((case.op, case.origin.number, case.fingerprint) for case in cases)])


def agreement(config: RunConfig, cases: Sequence[Case]) -> dict[str, object]:
    """What all servers must have in common. Paths may differ: each server keeps its files where it likes."""
    shared: dict[str, object] = {"version": __version__, "device": config.device, **config.checks}
    for name in ("shard", "timeout", "mix", "resume", "fail_on_skip", "soc", "label"):
        shared[f"--{name}"] = getattr(config, name)
    versions = versions_of(config)
    shared["the content of --kernels"] = versions.get("kernels")
    shared["the content of --plugin"] = versions.get("plugins")
    shared["the custom operator packages"] = versions.get("custom_ops")
    if cases:
        shared["cases"] = fingerprints = defaultdict[str, str](str)
        for case in cases:  # two workbooks may be of one operator
            fingerprints[f"{case.op} case {case.origin.number}"] += case.fingerprint
        shared["--sheet"] = sorted({case.origin.sheet for case in cases})
    return shared


def _info(config: RunConfig) -> RunInfo:
    assert config.source is not None
    chosen = [config.source.words, config.grep, config.checks, config.shard, config.kernels, config.plugins]
    return RunInfo(
        command=["mc2-test", *config.command],
        identity=_digest([config.device, config.ranks_asked_for, *chosen]),
        host=platform.node(),
        working_folder=str(Path.cwd()),
        scene=config.scene.name,
        standard=config.standard,
        device=config.device,
        world_size=config.ranks_asked_for,
        shard=config.shard,
        suite=config.suite_part,
        rerun_of=config.rerun_of,
        versions=versions_of(config),
        setup=setup_of(config),
    )


def _digest(value: object) -> str:
    return digest_of(ascii(value).encode())
