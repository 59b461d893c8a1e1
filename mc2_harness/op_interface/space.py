"""The cases that an operator can have: points in a space of sizes and options."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# One value for each of an operator's sizes and options, and for "ranks".
Point = Mapping[str, Any]


@dataclass(frozen=True)
class Size:
    """What CANN documents for one dimension. A row outside it draws a warning, and still runs."""

    low: int = 1
    high: int = 2**31 - 1
    multiple: int = 1
    divides_by_ranks: bool = False

    def step(self, ranks: int) -> int:
        return self.multiple * (ranks if self.divides_by_ranks else 1)

    def least(self, ranks: int) -> int:
        """The smallest legal value that leaves no tensor empty."""
        return -(-max(self.low, 1) // self.step(ranks)) * self.step(ranks)

    def most(self, ranks: int) -> int:
        return self.high // self.step(ranks) * self.step(ranks)

    def objection(self, name: str, value: int) -> str | None:
        if not self.low <= value <= self.high:
            return f"{name.upper()}={value} is outside {self.low} to {self.high}"
        if value % self.multiple:
            return f"{name.upper()}={value} is not a multiple of {self.multiple}"
        return None


@dataclass(frozen=True)
class Example:
    """A declared case. Sizes that its point leaves out take their least value, and options their first.

    With no "ranks" it runs on any number, unless its cells depend on that number: then it runs on 2.
    """

    label: str
    point: Point
    cells: Mapping[str, object] | None = None
    """Written over the point's cells: other ranges, or what makes an illegal case illegal."""
