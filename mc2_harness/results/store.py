"""Runs on disk: <out>/runs/<id>/ holds run.json and results.jsonl."""

import fcntl
import json
import secrets
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pydantic import ValidationError

from mc2_harness.errors import InputError
from mc2_harness.results.csv_files import CsvFiles
from mc2_harness.results.files import replace_file, writing
from mc2_harness.results.journal import ADVICE, Append, Journal
from mc2_harness.results.record import FORMAT_VERSION, CaseRecord, RunInfo, Status, now

RUNS = "runs"
LATEST = "latest"
INFO = "run.json"
RESULTS = "results.jsonl"
WITHDRAWN = "withdrawn.jsonl"
# Joins the versions of something that changed before a run was resumed.
THEN = ", then "

# A case within one run: workbook, sheet, case number.
RowKey = tuple[str, str, int]
# A case across runs: operator, sheet, case name, scene, world size.
CaseKey = tuple[str, str, str, str, int]


def row_key(record: CaseRecord) -> RowKey:
    return record.workbook, record.sheet, record.case_number


def case_key(record: CaseRecord) -> CaseKey:
    return record.op, record.sheet, record.case_name, record.scene, record.world_size


@dataclass(frozen=True)
class Run:
    folder: Path
    info: RunInfo
    # The last attempt of each case, in the order of the first attempts.
    records: list[CaseRecord]


def load_run(path_or_id: str | Path, out: Path = Path()) -> Run:
    """Reads a run's folder, its run.json, an output folder's latest run, or an id (or `latest`) in `out`."""
    folder = _find_run(Path(path_or_id), out)
    info = _read_info(folder)
    return Run(folder, info, list({row_key(record): record for record in _read_records(folder)}.values()))


def load_earlier_run(path_or_id: str, out: Path, current_id: str) -> Run:
    """For a run that has begun, `latest` means the newest other run that has results."""
    run = load_run(path_or_id, out)
    if run.info.id != current_id or current_id in path_or_id:
        return run
    others = (load_run(folder) for folder, info in _newest_first(run.folder.parent) if info.id != current_id)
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
            # Copies and some file systems drop the link.
            if place.name == LATEST and (runs := _newest_first(place.parent)):
                return runs[0][0].resolve()
    raise InputError(f"no run {str(given)!r}: it is neither a folder with a run nor an id in {out / RUNS}")


def _newest_first(runs: Path) -> list[tuple[Path, RunInfo]]:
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


def _read_records(folder: Path) -> Iterator[CaseRecord]:
    """Every attempt, but for a last line that is still being written."""
    path = folder / RESULTS
    try:
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    yield CaseRecord.model_validate_json(line)
                except ValidationError as error:
                    if line.endswith(b"\n") and line.strip():
                        first = error.errors()[0]
                        cause = " ".join([*map(str, first["loc"]), first["msg"]])
                        raise InputError(f"{path}, line {number} is damaged: {cause}") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def _storable(value: Any) -> Any:
    """Spells out what JSON cannot hold: the bytes of a file name or a message that are not UTF-8."""
    if type(value) is str:
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {key: _storable(item) for key, item in value.items()}
    return [_storable(item) for item in value] if isinstance(value, list) else value


def _line(record: CaseRecord) -> str:
    return record.model_dump_json() + "\n"


def _cut_torn_line(path: Path) -> None:
    with writing(path), path.open("r+b") as lines:
        lines.truncate(sum(len(line) for line in lines if line.endswith(b"\n")))


def _lock(folder: Path) -> BinaryIO | None:
    """Holds the run until the file is closed or the process ends. Forked workers do not inherit it."""
    with writing(folder):
        lock = (folder / ".lock").open("ab")
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            lock.close()
            return None
        return lock


class _Attempt(NamedTuple):
    number: int
    fingerprint: str
    world_size: int
    status: Status


class RunWriter:
    """Writes one run. Get one from `create` or `resume`, in a `with` statement."""

    def __init__(self, folder: Path, info: RunInfo, csv_files: CsvFiles, lock: BinaryIO) -> None:
        self.folder = folder
        self.info = info
        self.resumed = False
        # The statuses of the last attempts.
        self.counts: Counter[Status] = Counter()
        self.csv_files = csv_files
        self._lock = lock
        self._journal = Journal(folder)
        self._attempts: dict[RowKey, _Attempt] = {}

    @classmethod
    def create(cls, out: Path, info: RunInfo, csv_files: CsvFiles) -> "RunWriter":
        run_id = f"{info.started:%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
        folder = out.absolute() / RUNS / run_id
        with writing(out / RUNS):
            folder.mkdir(parents=True)
            (folder / RESULTS).touch()
        # Nobody tries a run's lock before its run.json exists.
        lock = _lock(folder)
        assert lock is not None
        run = cls(folder, info, csv_files, lock)
        run.update(id=run_id)
        run._link_as_latest()
        return run

    @classmethod
    def resume(cls, out: Path, info: RunInfo, csv_files: CsvFiles) -> "RunWriter":
        """Continues the newest unlocked run with this identity. With none, starts one: `resumed` tells."""
        for folder, earlier in _newest_first(out.absolute() / RUNS):
            if earlier.identity == info.identity and (lock := _lock(folder)):
                run = cls(folder, earlier, csv_files, lock)
                run._catch_up()
                return run
        return cls.create(out, info, csv_files)

    def __enter__(self) -> "RunWriter":
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.close()

    def is_pending(
        self, workbook: str, sheet: str, case_number: int, fingerprint: str, world_size: int, failed_too: bool
    ) -> bool:
        """Whether the row has not run as it now stands, or, with `failed_too`, did not pass."""
        last = self._attempts.get((_storable(workbook), sheet, case_number))
        if last is None or (last.fingerprint, last.world_size) != (fingerprint, world_size):
            return True
        return failed_too and last.status is not Status.PASS

    def append(self, record: CaseRecord) -> None:
        """Numbers the attempt, and adds it to the record and then to the CSV files."""
        last = self._attempts.get((_storable(record.workbook), record.sheet, record.case_number))
        record.attempt = last.number + 1 if last else 1
        record = CaseRecord.model_validate(_storable(record.model_dump()))
        line = Append(file=f"{RUNS}/{self.folder.name}/{RESULTS}", text=_line(record))
        self._count(record)
        self._journal.commit([line, *self.csv_files.appends(record)])

    def update(self, **info_fields: object) -> None:
        self.info = RunInfo.model_validate(_storable(dict(self.info) | info_fields))
        replace_file(self.folder / INFO, self.info.model_dump_json(indent=2).encode() + b"\n", ADVICE)

    def note_versions(self, versions: Mapping[str, str | None]) -> None:
        """Keeps a version that has changed beside the new one, since earlier cases ran on it."""
        noted = dict(self.info.versions)
        for name, version in versions.items():
            if not (earlier := noted.get(name)):
                noted[name] = version
            elif version and version != earlier.rpartition(THEN)[2]:
                noted[name] = f"{earlier}{THEN}{version}"
        self.update(versions=noted)

    def finish(self, exit_status: int) -> None:
        self.update(finished=now(), exit_status=exit_status)

    def follow_rows(self, rows: Mapping[RowKey, tuple[str, str]]) -> None:
        """Renumbers the records of rows that have moved, and sets aside those of rows that are gone.

        `rows` gives the name and the rerun command of each row as the workbooks now stand.
        """
        present = {(_storable(book), sheet, number): row for (book, sheet, number), row in rows.items()}
        numbers = {(*key[:2], name): key[2] for key, (name, _) in reversed(present.items())}
        records, kept, withdrawn = list(_read_records(self.folder)), [], []
        for record in records:
            book, sheet, number = row_key(record)
            if present.get((book, sheet, number), ("", ""))[0] == record.case_name:
                kept.append(record)
            elif number := numbers.get((book, sheet, record.case_name), 0):
                repro = _storable(present[book, sheet, number][1])
                kept.append(record.model_copy(update={"case_number": number, "repro": repro}))
            else:
                withdrawn.append(record)
        if len(kept) == len(records) and all(new is old for new, old in zip(kept, records, strict=True)):
            return
        with writing(self.folder / WITHDRAWN, ADVICE), (self.folder / WITHDRAWN).open("ab") as file:
            file.write("".join(map(_line, withdrawn)).encode())
        replace_file(self.folder / RESULTS, "".join(map(_line, kept)).encode(), ADVICE)
        self.counts, self._attempts = Counter(), {}
        for record in kept:
            self._count(record)

    def _catch_up(self) -> None:
        self._journal.recover()
        _cut_torn_line(self.folder / RESULTS)
        self._journal.commit([])
        for record in _read_records(self.folder):
            self._count(record)
        self.resumed = True
        self.update(finished=None, exit_status=None)
        self._link_as_latest()

    def _count(self, record: CaseRecord) -> None:
        if last := self._attempts.get(row_key(record)):
            self.counts -= Counter([last.status])
        self._attempts[row_key(record)] = _Attempt(
            record.attempt, record.fingerprint, record.world_size, record.status
        )
        self.counts[record.status] += 1

    def _link_as_latest(self) -> None:
        draft = self.folder / ".latest"
        # Readers do without the link on a file system that has none.
        with suppress(OSError):
            draft.unlink(missing_ok=True)
            draft.symlink_to(self.folder.name)
            draft.replace(self.folder.with_name(LATEST))
