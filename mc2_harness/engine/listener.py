"""The engine prints nothing. It tells a listener what happens."""

from typing import Protocol

from mc2_harness.results.record import CaseRecord
from mc2_harness.results.run_writer import RunWriter


class Listener(Protocol):
    def say(self, line: str) -> None: ...

    def warn(self, message: str) -> None: ...

    def error(self, message: str) -> None: ...

    def sweep_started(self, run: RunWriter, pending: int, total: int) -> None: ...

    def case_ended(self, record: CaseRecord) -> None: ...

    def sweep_ended(self, run: RunWriter, early: bool) -> None: ...
