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
    records = list({row_key(record): record for record in read_records(folder, info)}.values())
    for record in records:
        # A resumed run may have other waivers than those that its first lines were written with.
        record.waiver = waiver_of(record, info)
    if (plan := read_plan(folder, info)) is None:
        return Run(folder, info, records, has_lost_plan=info.plan is not None)
    return Run(folder, info, *match_plan(plan, records, info))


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
