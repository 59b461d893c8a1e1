"""Reads runs from disk: <out>/runs/<id>/ holds run.json, plan.jsonl and results.jsonl."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from mc2_harness.errors import InputError
from mc2_harness.results.plans import match_plan, read_plan
from mc2_harness.results.record import FORMAT_VERSION, CaseRecord, RunInfo, row_key
from mc2_harness.results.waivers import waiver_of

RUNS = "runs"
LATEST = "latest"
INFO = "run.json"
RESULTS = "results.jsonl"
WITHDRAWN = "withdrawn.jsonl"

# A case across runs: operator, sheet, case name, scene, world size.
CaseKey = tuple[str, str, str, str, int]


def case_key(record: CaseRecord) -> CaseKey:
    return record.op, record.sheet, record.case_name, record.scene, record.world_size


@dataclass(frozen=True)
class Run:
    folder: Path
    info: RunInfo
    # The last attempt of each case, in the order of the first attempts.
    records: list[CaseRecord]
    # An ERROR for each planned case that has no result.
    missing: list[CaseRecord] = field(default_factory=list)
    has_lost_plan: bool = False

    @property
    def all_cases(self) -> list[CaseRecord]:
        return [*self.records, *self.missing]


def load_run(path_or_id: str | Path, out: Path = Path()) -> Run:
    """Reads a run's folder, its run.json, an output folder's latest run, or an id (or `latest`) in `out`."""
    folder = _find_run(Path(path_or_id), out)
    info = _read_info(folder)
    last = {row_key(record): record for record in read_records(folder, info)}
    plan = read_plan(folder, info)
    cases = list(_checked(last.values(), plan, info))
    records, missing = [each for each in cases if each.attempt], [each for each in cases if not each.attempt]
    return Run(folder, info, records, missing, has_lost_plan=plan is None and info.plan is not None)


class StoredCases:
    """A run's `all_cases`, read one at a time in each pass, so that a long run needs little memory."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.info = folder, _read_info(folder)
        places = {row_key(record): place for place, record in enumerate(read_records(folder, self.info))}
        self._last_attempts = set(places.values())

    def __iter__(self) -> Iterator[CaseRecord]:
        attempts = enumerate(read_records(self._folder, self.info))
        last = (record for place, record in attempts if place in self._last_attempts)
        return _checked(last, read_plan(self._folder, self.info), self.info)


def _checked(last: Iterable[CaseRecord], plan: list[bytes] | None, info: RunInfo) -> Iterator[CaseRecord]:
    for record in last if plan is None else match_plan(plan, last, info):
        # A resumed run may have other waivers than those that its first lines were written with.
        record.waiver = waiver_of(record, info)
        yield record


def load_runs(paths_or_ids: Iterable[str], out: Path) -> list[Run]:
    """As `load_run`. But a latest run that is a sweep of a suite brings the other sweeps in its folder."""
    runs = []
    for given in paths_or_ids:
        runs.append(run := load_run(given, out))
        if (part := run.info.suite) and run.folder.name not in given:
            newest = {
                (info.suite.group, info.suite.sweep): folder
                for folder, info in reversed(newest_first(run.folder.parent))
                if info.suite and info.suite.digest == part.digest
            }
            runs += [load_run(folder) for key, folder in newest.items() if key != (part.group, part.sweep)]
    return runs


def load_earlier_run(path_or_id: str, out: Path, current_id: str) -> Run:
    """For a run that has begun, `latest` means the newest other run that has results."""
    run = load_run(path_or_id, out)
    if run.info.id != current_id or current_id in path_or_id:
        return run
    others = (load_run(folder) for folder, info in newest_first(run.folder.parent) if info.id != current_id)
    return next((other for other in others if other.records), run)


def _find_run(given: Path, out: Path) -> Path:
    places = [given, given / RUNS / LATEST, given / LATEST, out / RUNS / given]
    if str(given) == LATEST:
        places = [out / RUNS / LATEST]
    elif given.name in (INFO, RESULTS):
        places = [given.parent]
    for place in places:
        with suppress(OSError):
            if (place / INFO).is_file():
                return place.resolve()
            if place.name == LATEST and place.is_symlink():
                raise InputError(f"the latest run, {place.resolve()}, is gone: name a run by its id")
            # Copies and some file systems drop the link.
            if place.name == LATEST and (runs := newest_first(place.parent)):
                return runs[0][0].resolve()
    raise InputError(f"no run {str(given)!r}: it is neither a folder with a run nor an id in {out / RUNS}")


def newest_first(runs: Path) -> list[tuple[Path, RunInfo]]:
    found = []
    for path in runs.glob(f"*/{INFO}"):
        if path.parent.name != LATEST:
            with suppress(InputError):
                found.append((path.parent, _read_info(path.parent)))
    return sorted(found, key=lambda run: run[1].started.timestamp(), reverse=True)


def _read_info(folder: Path) -> RunInfo:
    path = folder / INFO
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{path} has format {version}, and this mc2-test reads up to {FORMAT_VERSION}: upgrade it"
            )
        return RunInfo.model_validate(fields)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or does not describe a run") from error


def read_records(folder: Path, info: RunInfo) -> Iterator[CaseRecord]:
    """Every attempt that this run wrote, but for a last line that is still being written."""
    path = folder / RESULTS
    try:
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    record = CaseRecord.model_validate_json(line)
                    if record.run == info.id or info.format_version == 1:
                        yield record
                except ValidationError as error:
                    if line.endswith(b"\n") and line.strip():
                        first = error.errors()[0]
                        cause = " ".join([*map(str, first["loc"]), first["msg"]])
                        raise InputError(f"{path}, line {number} is damaged: {cause}") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
