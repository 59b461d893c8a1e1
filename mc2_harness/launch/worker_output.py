"""What a worker prints: its end is kept for the report of a failure, and all of it can be shown."""

import os
import tempfile
from collections.abc import Callable

from mc2_harness.launch.worker import LABEL_MARK, TAIL_BYTES

_MOST_CAPTURED_BYTES = 1 << 20


class OutputFile:
    """A temporary file that a worker appends to."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._tail = b""
        self._size = 0

    def limit(self) -> None:
        """A rank can print gigabytes, and only the end is shown."""
        if os.fstat(self.file.fileno()).st_size > _MOST_CAPTURED_BYTES:
            self._drain()

    def take_tail(self) -> str:
        self._drain()
        tail, skipped = self._tail.decode(errors="replace"), self._size - len(self._tail)
        self._tail, self._size = b"", 0
        return f"[{skipped} earlier bytes left out]\n{tail}" if skipped else tail

    def _drain(self) -> None:
        if size := self.file.seek(0, os.SEEK_END):
            self.file.seek(max(0, size - TAIL_BYTES))
            self._tail = (self._tail + self.file.read(TAIL_BYTES))[-TAIL_BYTES:]
            self._size += size
            self.file.truncate(0)


class ShownOutput(OutputFile):
    """The file is never cut, since that would lose what the worker writes at the same moment."""

    def __init__(self, show: Callable[[str, list[str]], None]) -> None:
        """`show` takes a label and some lines."""
        super().__init__()
        self._show = show
        self._read = 0
        self._label = ""
        self._open_line = b""

    def limit(self) -> None:
        self._pass_on()

    def _drain(self) -> None:
        end = os.fstat(self.file.fileno()).st_size
        while self._read < end:
            self._pass_on()
        self._add([self._open_line] if self._open_line else [])
        self._open_line = b""

    def _pass_on(self) -> None:
        """One piece at a time, so that the supervisor still hears its orders."""
        piece = os.pread(self.file.fileno(), _MOST_CAPTURED_BYTES, self._read)
        self._read += len(piece)
        *whole, self._open_line = (self._open_line + piece).split(b"\n")
        if len(self._open_line) > _MOST_CAPTURED_BYTES:
            whole, self._open_line = [*whole, self._open_line], b""
        lines = []
        for line in whole:
            text, mark, label = line.partition(LABEL_MARK)
            if text or not mark:
                lines.append(text)
            if mark:
                self._add(lines)
                lines, self._label = [], label.decode(errors="replace")
        self._add(lines)

    def _add(self, lines: list[bytes]) -> None:
        if lines:
            text = b"\n".join([*lines, b""])
            self._tail, self._size = (self._tail + text)[-TAIL_BYTES:], self._size + len(text)
            self._show(self._label, [line.decode(errors="replace") for line in lines])
