"""Writes one run, so that a kill at any moment loses at most the case in hand."""

import fcntl
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from mc2_harness.errors import InputError
from mc2_harness.results.csv_files import CsvFiles
from mc2_harness.results.files import replace_file, writing
from mc2_harness.results.journal import ADVICE, Append, Journal
from mc2_harness.results.plans import PLAN, digest_of, plan_content
from mc2_harness.results.record import (
    FORMAT_VERSION,
    CaseRecord,
    Failure,
    PlannedCase,
    RowKey,
    RunInfo,
    Status,
    now,
    row_key,
)
from mc2_harness.results.store import INFO, LATEST, RESULTS, RUNS, WITHDRAWN, newest_first, read_records
from mc2_harness.results.waivers import waiver_of


def storable(value: Any) -> Any:
    """Spells out what JSON cannot hold: the bytes of a file name or a message that are not UTF-8."""
    if type(value) is str:
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {key: storable(item) for key, item in value.items()}
    return [storable(item) for item in value] if isinstance(value, list) else value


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
    failures: list[Failure]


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
    def resume(
        cls,
        out: Path,
        info: RunInfo,
        csv_files: CsvFiles,
        is_same_build: Callable[[Path, RunInfo], bool] = lambda *_: True,
    ) -> "RunWriter":
        """Continues the newest run with this identity. With none, starts one: `resumed` tells."""
        for folder, earlier in newest_first(out.absolute() / RUNS):
            if earlier.identity == info.identity:
                if not (lock := _lock(folder)):
                    raise InputError(
                        f"run {earlier.id} is locked because it is still running: wait for it to end"
                    )
                if not is_same_build(folder, earlier):
                    lock.close()
                    break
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
        last = self._attempts.get((storable(workbook), sheet, case_number))
        if last is None or (last.fingerprint, last.world_size) != (fingerprint, world_size):
            return True
        return failed_too and last.status is not Status.PASS

    @property
    def flaky_count(self) -> int:
        return sum(bool(last.failures) and last.status is Status.PASS for last in self._attempts.values())

    def append(self, record: CaseRecord) -> None:
        """Numbers the attempt, and adds it to the record and then to the CSV files."""
        last = self._attempts.get((storable(record.workbook), record.sheet, record.case_number))
        record.run, record.attempt = self.info.id, last.number + 1 if last else 1
        if last and (last.fingerprint, last.world_size) == (record.fingerprint, record.world_size):
            record.earlier_failures = last.failures
        record.waiver = waiver_of(record, self.info)
        record = CaseRecord.model_validate(storable(record.model_dump()))
        line = Append(file=f"{RUNS}/{self.folder.name}/{RESULTS}", text=_line(record))
        self._count(record)
        self._journal.commit([line, *self.csv_files.appends(record)])

    def update(self, **info_fields: object) -> None:
        self.info = RunInfo.model_validate(storable(dict(self.info) | info_fields))
        replace_file(self.folder / INFO, self.info.model_dump_json(indent=2).encode() + b"\n", ADVICE)

    def note_versions(self, versions: Mapping[str, str | None]) -> None:
        self.update(versions={**self.info.versions, **versions})

    def write_plan(self, cases: Iterable[PlannedCase]) -> None:
        content = plan_content(PlannedCase.model_validate(storable(dict(case))) for case in cases)
        replace_file(self.folder / PLAN, content, ADVICE)
        self.update(plan=digest_of(content))

    def finish(self, exit_status: int) -> None:
        self.update(finished=now(), exit_status=exit_status)

    def follow_rows(self, rows: Mapping[RowKey, tuple[str, str]]) -> None:
        """Renumbers the records of rows that have moved, and sets aside those of rows that are gone.

        `rows` gives the name and the rerun command of each row as the workbooks now stand.
        """
        present = {(storable(book), sheet, number): row for (book, sheet, number), row in rows.items()}
        numbers = {(*key[:2], name): key[2] for key, (name, _) in reversed(present.items())}
        records, kept, withdrawn = list(read_records(self.folder, self.info)), [], []
        for record in records:
            book, sheet, number = row_key(record)
            if present.get((book, sheet, number), ("", ""))[0] == record.case_name:
                kept.append(record)
            elif number := numbers.get((book, sheet, record.case_name), 0):
                repro = storable(present[book, sheet, number][1])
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
        for record in read_records(self.folder, self.info):
            self._count(record)
        self.resumed = True
        self.update(format_version=FORMAT_VERSION, finished=None, exit_status=None, error="")
        self._link_as_latest()

    def _count(self, record: CaseRecord) -> None:
        if last := self._attempts.get(row_key(record)):
            self.counts -= Counter([last.status])
        self._attempts[row_key(record)] = _Attempt(
            record.attempt, record.fingerprint, record.world_size, record.status, record.failures
        )
        self.counts[record.status] += 1

    def _link_as_latest(self) -> None:
        draft = self.folder / ".latest"
        # Readers do without the link on a file system that has none.
        with suppress(OSError):
            draft.unlink(missing_ok=True)
            draft.symlink_to(self.folder.name)
            draft.replace(self.folder.with_name(LATEST))
