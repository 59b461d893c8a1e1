"""The result of one task, and of each rank in it."""

from dataclasses import dataclass, field
from typing import Literal

from mc2_harness.launch.channel import Json

Kind = Literal["done", "error", "timeout", "crash"]
# A silent rank is running but cannot say where: it is stopped, or native code holds its interpreter.
State = Literal["running", "silent", "returned", "raised", "died"]
# Ends the name of a watched group that the code under test uses.
TESTED_GROUP = " under test"


@dataclass
class RankReport:
    rank: int
    state: State = "running"
    phase: str = ""
    exception_type: str = ""
    exception_text: str = ""
    stack: str = ""  # the traceback, or else the Python stack
    output: str = ""  # the tail of stdout and stderr
    pid: int = 0
    exit_code: int | None = None  # negative for a signal
    collectives: dict[str, int] = field(default_factory=dict)  # begun in this task, by watched group
    is_input_error: bool = False
    keeps_worker: bool = False

    @property
    def is_unfinished(self) -> bool:
        return self.state in ("running", "silent")


@dataclass(frozen=True)
class Outcome:
    kind: Kind
    results: list[Json | None]
    culprits: list[int]
    message: str
    seconds: float
    reports: list[RankReport]
