"""--op as a source of cases. Imports torch only when the cases are asked for."""

from dataclasses import dataclass

from mc2_harness.cases.assignments import combinations
from mc2_harness.cases.case import Case
from mc2_harness.cases.choosing import Spans, numbered
from mc2_harness.engine.config import RunConfig, Warn
from mc2_harness.errors import InputError


@dataclass(frozen=True)
class OperatorSource:
    op: str
    sets: tuple[tuple[str, ...], ...] = ()
    """The words of each --set. With none, the cases are those of a sheet that `init` would write."""
    sheets: tuple[str, ...] = ()
    spans: Spans = ()
    is_mixed = False

    @property
    def words(self) -> tuple[str, ...]:
        sets = (word for each in self.sets for word in ("--set", *each))
        return "--op", self.op, *sets, "--sheet", *self.sheets, "--cases", *map(str, self.spans)

    def cases(self, config: RunConfig, warn: Warn) -> list[Case]:
        if self.sets and self.sheets:
            raise InputError("--sheet would do nothing with --set")
        assignments = [each for words in self.sets for each in combinations(words)]
        operators = config.operators
        from mc2_harness.op_interface.loading import operator_called
        from mc2_harness.tools.generate.operator_cases import assigned_cases, sheet_cases

        op = operator_called(self.op, operators)
        if assignments:
            sheets = [assigned_cases(op, assignments, config.ranks_asked_for, warn)]
        else:
            sheets = [sheet_cases(op, name, config.soc) for name in dict.fromkeys(self.sheets or [""])]
        return [case for cases in sheets for case in numbered(cases, self.spans, f"--op {self.op}")]
