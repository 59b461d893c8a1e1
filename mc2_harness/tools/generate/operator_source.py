"""--op as a source of cases. Imports torch only when the cases are asked for."""

from dataclasses import dataclass

from mc2_harness.cases.assignments import combinations
from mc2_harness.cases.case import Case
from mc2_harness.engine.config import RunConfig, Warn
from mc2_harness.errors import InputError


@dataclass(frozen=True)
class OperatorSource:
    op: str
    sets: tuple[tuple[str, ...], ...] = ()
    """The words of each --set. With none, the cases are those of a sheet that `init` would write."""
    sheet: str | None = None
    numbers: tuple[int, ...] = ()
    """None, one, or the first and the last."""
    is_mixed = False

    @property
    def words(self) -> tuple[str, ...]:
        sets = (word for each in self.sets for word in ("--set", *each))
        return "--op", self.op, *sets, "--sheet", self.sheet or "", "--cases", *map(str, self.numbers)

    def cases(self, config: RunConfig, warn: Warn) -> list[Case]:
        if self.sets and self.sheet:
            raise InputError("--sheet would do nothing beside --set")
        assignments = [each for words in self.sets for each in combinations(words)]
        operators = config.operators
        from mc2_harness.op_interface.loading import operator_called
        from mc2_harness.tools.generate.operator_cases import assigned_cases, sheet_cases

        op = operator_called(self.op, operators)
        if assignments:
            cases = assigned_cases(op, assignments, config.ranks_asked_for, warn)
        else:
            cases = sheet_cases(op, self.sheet, config.soc)
        first, last = (self.numbers[0], self.numbers[-1]) if self.numbers else (1, len(cases))
        if not 1 <= first <= len(cases):
            raise InputError(f"--op {self.op} has no case {first}: its cases are 1 to {len(cases)}")
        if last < first:
            raise InputError(f"cases {first} to {last} run backwards: give the smaller number first")
        return cases[first - 1 : last]
