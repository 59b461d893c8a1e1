"""A --kernels file that a run does not use would let the device's own kernels pass in its name."""

from collections.abc import Collection, Iterable

from mc2_harness.engine.config import RunConfig
from mc2_harness.errors import InputError, did_you_mean
from mc2_harness.op_interface.extras import entries_of
from mc2_harness.results.record import CaseRecord, Status


def refuse_unused_kernels(config: RunConfig, ops: Iterable[str], defined: Collection[str]) -> None:
    """Before any case runs. It can judge only operators that name their kernel."""
    entries = entries_of(config.operators[op] for op in ops if op in config.operators)
    if config.kernels and all(entries) and entries.isdisjoint(defined):
        unknown = set(defined) - entries_of(config.operators.values())
        hint = next(filter(None, (did_you_mean(name, entries) for name in sorted(unknown))), "")
        raise InputError(f"{_complaint(config)}: it has no {' or '.join(sorted(entries))}.{hint}")


def unused_kernels(config: RunConfig, records: Iterable[CaseRecord]) -> str | None:
    """After the run, from what the cases called. A case that raised an error cannot say."""
    used = (record.used_kernels_file for record in records if record.status is not Status.SKIP)
    return _complaint(config) if config.kernels and set(used) == {False} else None


def _complaint(config: RunConfig) -> str:
    return f"--kernels {config.kernels} replaces no kernel that this run calls"
