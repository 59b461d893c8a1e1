"""Reads each case's verdict from the established CSV files, as `upload_result.py NAME` does."""

import csv
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mc2_harness.errors import InputError
from mc2_harness.results.csv_rows import FORMULA_STARTS
from mc2_harness.results.record import CaseRecord, Status
from mc2_harness.results.store import INFO, RUNS, load_run

# NAME: the word in the names of the files that other tools write.
_OTHER_TOOLS = {"moe": "moe", "eplb": "EPLB"}


@dataclass(frozen=True)
class Verdicts:
    # By case name: why it failed, or None if it succeeded.
    failures: dict[str, str | None]
    files: list[Path]
    on_cpu: bool = False


class _Row(NamedTuple):
    rank: int
    # Empty in the layouts that have one row per rank.
    output: str
    passed: bool


def read_verdicts(name: str, folder: Path) -> Verdicts:
    if "fuzz" in name:
        raise InputError(
            "the fuzz mode is not supported: it invents rows for cases that it never saw run. "
            "Run the cases, then upload that run"
        )
    verdicts = _of_other_tool(name, folder) if name in _OTHER_TOOLS else _of_operator(name, folder)
    if not verdicts.failures:
        raise InputError(f"there are no result rows for {name} in {folder}")
    started = folder / "case_name.csv"
    # case_name.csv lists no case of a _cpu file.
    if started.exists() and not name.endswith("_cpu"):
        for _, cells in _rows(started):
            verdicts.failures.setdefault(cells[0], "it is in case_name.csv, but has no result")
    return verdicts


def _of_other_tool(name: str, folder: Path) -> Verdicts:
    files = [path for path in sorted(folder.glob(f"*{_OTHER_TOOLS[name]}*.csv")) if "MC2" not in path.name]
    failures: dict[str, str | None] = {}
    for path in files:
        for _, cells in _rows(path):
            if "ep_recv_counts" in cells:
                continue
            if "FAIL" in cells[-1].upper():
                failures[cells[0]] = f"it failed in {path.name}"
            elif "PASS" in cells[-1].upper():
                failures.setdefault(cells[0], None)
    return Verdicts(failures, files)


def _of_operator(name: str, folder: Path) -> Verdicts:
    path = folder / f"{name}_result.csv"
    if not path.is_file():
        raise InputError(f"{name} is not a run, and there is no {path}")
    rows = defaultdict(list)
    for number, cells in _rows(path):
        if len(cells) < 3 or not cells[1].isdecimal():
            raise InputError(f"{path}, line {number}: expected case_name,rank,PASS or FAIL")
        passed = cells[2].lstrip("('").upper().startswith("PASS")
        rows[cells[0]].append(_Row(int(cells[1]), cells[3] if len(cells) > 3 else "", passed))
    # The file names neither the device nor the number of ranks, but the runs' records may.
    recorded = _latest_records(folder, rows)
    if cpu_apart := (folder / f"{name}_cpu_result.csv").exists():
        recorded = {case: record for case, record in recorded.items() if record.device != "cpu"}
    failures = {case: _why_failed(each, recorded.get(case)) for case, each in rows.items()}
    on_cpu = name.endswith("_cpu") or (not cpu_apart and _any_last_ran_on_cpu(folder, rows))
    return Verdicts(failures, [path], on_cpu)


def _latest_records(folder: Path, cases: Mapping[str, object]) -> dict[str, CaseRecord]:
    with suppress(InputError):
        return {
            each.case_name: each for each in load_run("latest", folder).records if each.case_name in cases
        }
    return {}


def _any_last_ran_on_cpu(folder: Path, cases: Mapping[str, object]) -> bool:
    """Looks in every run, since the latest may be of another operator."""
    records = []
    for path in folder.glob(f"{RUNS}/*/{INFO}"):
        with suppress(InputError):
            records += [each for each in load_run(path).records if each.case_name in cases]
    records.sort(key=lambda each: each.finished.timestamp())
    return (
        "cpu" in {each.case_name: each.device for each in records if each.status is not Status.SKIP}.values()
    )


def _why_failed(rows: list[_Row], record: CaseRecord | None) -> str | None:
    if record and [row[:2] for row in rows[-record.world_size :]] == _in_order(record.world_size):
        # mc2-test writes an attempt's rows at once and in order.
        attempt = rows[-record.world_size :]
        expected = len(attempt)
    else:
        attempt = _last_attempt(rows)
        world_size = max(row.rank for row in rows) + 1
        # The established tool never runs on 1 or 3 ranks: there the others died.
        expected = (world_size + (world_size in (1, 3))) * len({row.output for row in rows})
    if failed := sorted({row.rank for row in attempt if not row.passed}):
        return f"it failed on rank(s) {', '.join(map(str, failed))}"
    if record and record.is_flaky:
        return "it is flaky: it failed before it passed"
    if len(attempt) < expected:
        return f"its last attempt has {len(attempt)} of {expected} rows"
    return None


def _in_order(world_size: int) -> list[tuple[int, str]]:
    return [(rank, "") for rank in range(world_size)]


def _last_attempt(rows: list[_Row]) -> list[_Row]:
    """Nothing marks an attempt, but none has the same output of the same rank twice."""
    attempt: dict[tuple[int, str], _Row] = {}
    for row in rows:
        if (row.rank, row.output) in attempt:
            attempt.clear()
        attempt[row.rank, row.output] = row
    return list(attempt.values())


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file, strict=True)
            for row in reader:
                if any(cells := [cell.strip() for cell in row]):
                    yield reader.line_num, [_unescaped(cells[0]), *cells[1:]]
    except (OSError, UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"cannot read {path} as a UTF-8 CSV file: {error}") from error


def _unescaped(name: str) -> str:
    return name[1:] if name.startswith("'") and name[1:].startswith(FORMULA_STARTS) else name
