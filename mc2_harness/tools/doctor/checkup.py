"""What the doctor's steps have found so far. Imports no torch."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Literal

from mc2_harness.cases.case import Case
from mc2_harness.engine.config import RunConfig
from mc2_harness.engine.listener import Listener
from mc2_harness.op_interface.limits import Target
from mc2_harness.results.files import replace_file

CPU_RANKS = 2
_SAVED = "checkup.pickle"

# From the worst to the mildest.
Level = Literal["FAIL", "NOT RUN", "WARN", "KNOWN"]
_LEVELS: tuple[Level, ...] = ("FAIL", "NOT RUN", "WARN", "KNOWN")


class Suspect(str, Enum):
    INSTALL = "the install"
    KERNEL = "the kernel"
    TOOL = "this tool"
    NONE = "-"


@dataclass(frozen=True)
class Problem:
    level: Level
    what: str
    suspect: Suspect
    advice: str


@dataclass
class StepResult:
    name: str
    problems: list[Problem] = field(default_factory=list)
    summary: str = ""
    seconds: float = 0
    has_finished: bool = False
    is_usable: bool = False
    """Whether the steps that need it can run."""
    is_optional: bool = False
    """Whether the exit status may be 0 though it did not run."""

    @property
    def status(self) -> str:
        levels = {problem.level for problem in self.problems}
        return next((level for level in _LEVELS if level in levels), "OK" if self.has_finished else "NOT RUN")

    @property
    def is_red(self) -> bool:
        return self.status == "FAIL" or (self.status == "NOT RUN" and not self.is_optional)


@dataclass
class Knowledge:
    """It passes from each step's process to the next."""

    steps: dict[str, StepResult] = field(default_factory=dict)
    versions: dict[str, str | None] = field(default_factory=dict)
    cards: int = 0
    target: Target = field(default_factory=Target)
    ranks: int = CPU_RANKS
    arithmetic: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)
    """Set for the later steps, to avoid a problem that an earlier one has named."""
    cases: dict[tuple[str, str], list[Case]] = field(default_factory=dict)
    """By operator and sheet."""
    unsound_operators: set[str] = field(default_factory=set)
    """They failed or were skipped, so they would say nothing about a scene."""


@dataclass
class Checkup:
    config: RunConfig
    folder: Path
    names: tuple[str, ...]
    """The operators that the user chose. Empty for all."""
    listener_for: Callable[[RunConfig], Listener]
    known: Knowledge = field(default_factory=Knowledge)

    @property
    def step(self) -> StepResult:
        """The one that is running."""
        return next(reversed(self.known.steps.values()))

    def add(self, level: Level, what: str, suspect: Suspect, advice: str) -> None:
        self.step.problems.append(Problem(level, what, suspect, advice))
        self.save()

    def conclude(self, summary: str, is_usable: bool = True) -> None:
        self.step.summary, self.step.is_usable = summary, is_usable

    def save(self) -> None:
        replace_file(self.folder / _SAVED, pickle.dumps(self.known))

    def take_saved(self) -> None:
        """The folder is private to this user, so only a step's process has written the file."""
        self.known = pickle.loads((self.folder / _SAVED).read_bytes())
        (self.folder / _SAVED).unlink()
