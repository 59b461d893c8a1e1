"""What CANN takes, as data: an operator's rules, and the chips and releases on which each one holds."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mc2_harness.devices.choice import CHIP_OF_MODEL


@dataclass(frozen=True)
class Target:
    """Where a case is meant to run."""

    chip: str | None = None
    """A chip, or one of its models such as 950PR. With None, only the rules of every chip count."""
    cann: str | None = None
    """The release. None stands for the newest."""
    graph: bool | None = None
    """Whether the case runs in a graph. With None, it may do so, if graphs take any case."""

    @classmethod
    def of(cls, worker_info: Mapping[str, Any]) -> "Target":
        chip = worker_info["model"] or worker_info["chip"]
        return cls(chip, worker_info["versions"].get("cann"), worker_info["graph"])

    @property
    def family(self) -> str | None:
        """The chip as `Operator.chips` names it."""
        return self.chip and CHIP_OF_MODEL.get(self.chip, self.chip)


@dataclass(frozen=True)
class Limit:
    """One rule of CANN. A case that breaks it is still tried, and a refusal is then a SKIP."""

    rule: str
    """As users read it, such as "x2 is not transposed"."""
    holds: Callable[[Any], object] | None = None
    """It is given a placed case that passed `check`. None: no case can keep the rule."""
    chips: Sequence[str] = ()
    """Chips or models. Empty: all."""
    before: str | None = None
    """The first release of CANN without this rule."""
    in_graphs: bool = False
    """Whether only graph scenes have it."""
    refuses: bool = True
    """Whether CANN checks it. If not, a case that breaks it is a SKIP without being tried."""
    counts_ranks: bool = False
    """Whether it is about the number of ranks, which a row may leave to the run."""
    late: bool = False
    """Whether it is younger than the operator's shipped workbooks. See `Extras.first_declarations`."""

    def binds(self, target: Target) -> bool:
        return (
            (not self.chips or target.chip in self.chips or target.family in self.chips)
            and (not self.before or () < release_numbers(target.cann) < release_numbers(self.before))
            and (not self.in_graphs or (bool(self.holds) if target.graph is None else target.graph))
        )

    @property
    def where(self) -> str:
        """Such as "on 910C before CANN 9.0". Empty for a rule that holds everywhere."""
        parts = (
            self.chips and f"on {' and '.join(self.chips)}",
            self.before and f"before CANN {self.before}",
            self.in_graphs and "in graphs",
        )
        return " ".join(str(part) for part in parts if part)

    def __str__(self) -> str:
        return f"{self.where}, {self.rule}" if self.where else self.rule


def release_numbers(release: str | None) -> tuple[int, ...]:
    """(8, 3) for 8.3.RC1. Empty if the text names no release."""
    found = re.match(r"(\d+)\.(\d+)", release or "")
    return tuple(map(int, found.groups())) if found else ()
