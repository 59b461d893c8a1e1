"""Opens and closes a run's record, and says which runs and servers are doing the same work."""

import hashlib
import platform
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from mc2_harness import __version__
from mc2_harness.cases.case import Case
from mc2_harness.devices.choice import sign_of_ascend
from mc2_harness.engine.config import RunConfig
from mc2_harness.engine.listener import Listener
from mc2_harness.errors import InputError
from mc2_harness.results.csv_files import CsvFiles
from mc2_harness.results.exit_status import INTERRUPTED, NOTHING_RAN
from mc2_harness.results.junit import junit_of_run
from mc2_harness.results.record import RunInfo
from mc2_harness.results.store import RUNS, RunWriter


@contextmanager
def recording(config: RunConfig, listener: Listener) -> Iterator[RunWriter]:
    csv_files = CsvFiles(config.out, cpu_apart=sign_of_ascend(config.soc) is not None, legacy_stems={})
    run = (RunWriter.resume if config.resume else RunWriter.create)(config.out, _info(config), csv_files)
    if config.resume and not run.resumed:
        listener.warn(
            f"no earlier run of this command in {config.out / RUNS} can be resumed, so this one starts afresh"
        )
    with run, junit_of_run(run.folder, config.junit):
        run.note_versions({"mc2_test": __version__, "python": platform.python_version()})
        if config.kernels:
            run.note_versions({"kernels": _digest(config.kernels.read_bytes())})
        try:
            yield run
        except (InputError, KeyboardInterrupt) as error:
            with suppress(InputError):  # the disk may be the cause
                run.update(exit_status=NOTHING_RAN if isinstance(error, InputError) else INTERRUPTED)
            raise


def agreement(config: RunConfig, cases: Sequence[Case]) -> dict[str, object]:
    """What all servers must have in common. Paths may differ: each server keeps its files where it likes."""
    shared: dict[str, object] = {"version": __version__, "device": config.device, **config.checks}
    for name in ("shard", "timeout", "mix", "resume", "fail_on_skip", "soc"):
        shared[f"--{name}"] = getattr(config, name)
    shared["the content of --kernels"] = config.kernels and _digest(config.kernels.read_bytes())
    shared["the content of --plugin"] = [
        _digest(Path(plugin).read_bytes()) if Path(plugin).is_file() else plugin for plugin in config.plugins
    ]
    if cases:
        shared["cases"] = fingerprints = defaultdict[str, str](str)
        for case in cases:  # two workbooks may be of one operator
            fingerprints[f"{case.op} case {case.origin.number}"] += case.fingerprint
        shared["--sheet"] = sorted({case.origin.sheet for case in cases})
    return shared


def _info(config: RunConfig) -> RunInfo:
    assert config.source is not None
    chosen = [config.source.words, config.checks, config.shard, config.kernels, config.plugins]
    return RunInfo(
        command=["mc2-test", *config.command],
        identity=_digest([config.device, config.ranks_asked_for, *chosen]),
        host=platform.node(),
        scene=config.scene.name,
        standard=config.standard,
        device=config.device,
        world_size=config.ranks_asked_for,
        shard=config.shard,
    )


def _digest(value: object) -> str:
    return hashlib.sha256(repr([value]).encode(errors="backslashreplace")).hexdigest()[:16]
