"""Appends a case's text to several files exactly once, whenever the process is killed.

Runs in one output folder share their CSV files, so they write under one lock. With the lock, a run puts its
id in the lock file, notes in its journal what it will append and at which offsets, appends, and empties the
lock file. A run that finds an id there first repairs the files of that interrupted run: partly written text
is removed, and stays pending in that run's journal until it resumes.
"""

import errno
import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pydantic import BaseModel, TypeAdapter, ValidationError

from mc2_harness.results.files import replace_file, writing

JOURNAL = "journal.json"
ADVICE = " Finished cases are kept: fix that, then run again with --resume."


class Append(BaseModel):
    # Relative to the output folder, which may be moved between a run and its resumption.
    file: str
    text: str
    # Comes first when the file is new.
    header: str = ""
    # Where the text goes, and what precedes it there; no offset while the text is pending.
    offset: int | None = None
    lead: str = ""

    @property
    def content(self) -> bytes:
        return (self.lead + self.text).encode()


APPENDS = TypeAdapter(list[Append])


class Journal:
    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder
        self._out = run_folder.parent.parent

    def commit(self, appends: Sequence[Append]) -> None:
        """Writes this run's pending text, then `appends`."""
        with self._locked() as lock:
            to_write = [append for append in self._load() if append.offset is None] + list(appends)
            self._assign_offsets(to_write)
            lock.write(self._folder.name.encode())
            self._save(to_write)
            for append in to_write:
                self._write(append)
            lock.truncate(0)

    def recover(self) -> None:
        """Removes this run's partly written text, so that the next commit writes it whole."""
        with self._locked():
            self._repair(interrupted=False)

    @contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        path = self._folder.parent / ".lock"
        with writing(path, ADVICE), path.open("a+b", buffering=0) as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            lock.seek(0)
            if interrupted_run := lock.read().decode():
                Journal(path.with_name(interrupted_run))._repair(interrupted=True)
                lock.truncate(0)
            yield lock

    def _repair(self, interrupted: bool) -> None:
        if appends := self._load():
            pending = [append for append in appends if self._remove_partial(append, interrupted)]
            self._save([append.model_copy(update={"offset": None}) for append in pending])

    def _remove_partial(self, append: Append, interrupted: bool) -> bool:
        """Removes the part of `append` that was written, unless all of it was. True if it is pending."""
        if append.offset is None:
            return True
        path = self._out / append.file
        found = _read(path, append.offset, len(append.content))
        if found == append.content:
            return False
        if found and append.content.startswith(found):
            with writing(path, ADVICE):
                os.truncate(path, append.offset)
            return True
        # After a whole commit, only the user can have removed the text.
        return interrupted

    def _assign_offsets(self, appends: Sequence[Append]) -> None:
        ends: dict[str, int] = {}
        for append in appends:
            path = self._out / append.file
            append.lead = ""
            if append.file not in ends:
                ends[append.file] = size = path.stat().st_size if path.is_file() else 0
                if size == 0:
                    append.lead = append.header
                elif _read(path, size - 1, 1) != b"\n":
                    # Another program did not end its last line.
                    append.lead = "\r\n" if append.text.endswith("\r\n") else "\n"
            append.offset = ends[append.file]
            ends[append.file] += len(append.content)

    def _write(self, append: Append) -> None:
        path = self._out / append.file
        try:
            with writing(path, ADVICE), path.open("ab") as file:
                _refuse_if_locked(file)
                file.write(append.content)
        except BaseException:
            with suppress(Exception):
                self._remove_partial(append, interrupted=True)
            raise

    def _load(self) -> list[Append]:
        try:
            return APPENDS.validate_json((self._folder / JOURNAL).read_bytes())
        except (FileNotFoundError, ValidationError):
            # The run has written nothing yet, was deleted, or lost its journal to a power cut.
            return []

    def _save(self, appends: list[Append]) -> None:
        replace_file(self._folder / JOURNAL, APPENDS.dump_json(appends), ADVICE)


def _read(path: Path, offset: int, size: int) -> bytes:
    if not path.is_file():
        return b""
    with writing(path, ADVICE), path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def _refuse_if_locked(file: BinaryIO) -> None:
    """A spreadsheet program that holds the file would drop our rows when it saves."""
    # Linux has two kinds of lock, and neither sees the other.
    for lock in (fcntl.flock, fcntl.lockf):
        try:
            lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise OSError(errno.EAGAIN, "another program has locked it") from None
        lock(file, fcntl.LOCK_UN)
