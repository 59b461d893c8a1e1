"""Merges runs or shards, and says what changed since a baseline."""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import TypeVar

from mc2_harness.results.record import CaseRecord, RunInfo, Status
from mc2_harness.results.store import Run, case_key, row_key
from mc2_harness.results.timing import Change

NEW_FAILURE = "new failure"
REGRESSION = "regression"
NEWLY_SKIPPED = "newly skipped"
FIXED = "fixed"
NEWS = (NEW_FAILURE, REGRESSION, NEWLY_SKIPPED, FIXED)

Item = TypeVar("Item")
Key = TypeVar("Key")


@dataclass
class Entry:
    record: CaseRecord
    # "cpu", or "npu" and the chip. Results of different targets are never added up or compared.
    target: str
    change: Change | None
    before: Status | None = None
    # Whether the baseline has results for this target.
    compared: bool = False

    @property
    def failed(self) -> bool:
        return _failed(self.record.status)

    @property
    def news(self) -> str | None:
        if self.compared and self.failed and not _failed(self.before):
            return NEW_FAILURE
        if self.change and self.change.verdict == "slower":
            return REGRESSION
        if self.record.status is Status.SKIP and self.before not in (None, Status.SKIP):
            return NEWLY_SKIPPED
        return FIXED if self.record.status is Status.PASS and _failed(self.before) else None


@dataclass(frozen=True)
class Merged:
    runs: list[Run]
    baseline: list[Run]
    entries: list[Entry]
    # Why the entries may not be the whole truth.
    warnings: list[str]


def merge(runs: Iterable[Run], baseline: Iterable[Run] = ()) -> Merged:
    runs, baseline = _oldest_first(runs), _oldest_first(baseline)
    entries = _entries(runs)
    warnings = [
        *_missing_shards(runs),
        *(
            f"Run {run.info.id} has not finished, so cases may be missing."
            for run in runs
            if not run.info.finished
        ),
    ]
    if repeats := sum(len(run.records) for run in runs) - len(entries):
        warnings.append(f"{repeats} result(s) are left out because a newer run has the same case.")
    if baseline:
        earlier = _entries(baseline)
        warnings += [f"Baseline: {warning}" for warning in _missing_shards(baseline)]
        warnings += _compare_statuses(earlier, entries)
        _compare_timings(earlier, entries)
    return Merged(runs, baseline, entries, warnings)


def target_of(device: str, chip: str | None) -> str:
    return f"{device} {chip}" if chip and device != "cpu" else device


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def _failed(status: Status | None) -> bool:
    return status not in (None, Status.PASS, Status.SKIP)


def _oldest_first(runs: Iterable[Run]) -> list[Run]:
    return sorted({run.folder: run for run in runs}.values(), key=lambda run: run.info.started.timestamp())


def _entries(runs: Sequence[Run]) -> list[Entry]:
    entries = {}
    for run in runs:
        for record in run.records:
            target = target_of(record.device, run.info.chip)
            entry = Entry(record, target, record.timing.change if record.timing else None)
            entries[target, run.info.standard, row_key(record), case_key(record)] = entry
    return list(entries.values())


def _missing_shards(runs: Sequence[Run]) -> Iterator[str]:
    present = defaultdict(set)
    for run in runs:
        if run.info.shard:
            index, count = run.info.shard
            present[_suite(run.info), count].add(index)
    for (suite, count), indices in present.items():
        if missing := [f"{index}/{count}" for index in range(count) if index not in indices]:
            yield f"Missing shard {', '.join(missing)} of {suite}."


def _suite(info: RunInfo) -> str:
    """Names what the shards of one sweep share. Their folders and ports differ from server to server."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--xlsx", nargs="*", default=[])
    parser.add_argument("--sheet", nargs="*", default=[])
    flags, _ = parser.parse_known_args(info.command)
    names = [*(PurePath(workbook).name for workbook in flags.xlsx), *flags.sheet]
    return " ".join([*names, f"scene {info.scene} on {target_of(info.device, info.chip)}"])


def _compare_statuses(earlier: Sequence[Entry], entries: Sequence[Entry]) -> list[str]:
    # Two workbooks of one operator may use one case name.
    by_workbook: defaultdict[object, dict[str, Status]] = defaultdict(dict)
    for entry in earlier:
        by_workbook[entry.target, case_key(entry.record)][entry.record.workbook] = entry.record.status
    targets = {entry.target for entry in earlier}
    for entry in entries:
        entry.compared = entry.target in targets
        if statuses := by_workbook.get((entry.target, case_key(entry.record))):
            entry.before = statuses.get(entry.record.workbook, next(iter(statuses.values())))
    warnings = [
        f"The baseline has no results on {target}, so those cases are not compared."
        for target in sorted({entry.target for entry in entries} - targets)
    ]
    if gone := by_workbook.keys() - {(entry.target, case_key(entry.record)) for entry in entries}:
        warnings.append(f"{len(gone)} case(s) of the baseline have no result here.")
    return warnings


def _compare_timings(earlier: Sequence[Entry], entries: Sequence[Entry]) -> None:
    from mc2_harness.results.regression import compare_runs

    baselines = grouped(earlier, _conditions)
    for conditions, group in grouped(entries, _conditions).items():
        before = [entry.record for entry in baselines.get(conditions, [])]
        changes = compare_runs(before, [entry.record for entry in group])
        for entry in group:
            entry.change = changes.get(row_key(entry.record))


def _conditions(entry: Entry) -> tuple[str, str, int]:
    return entry.target, entry.record.scene, entry.record.world_size
