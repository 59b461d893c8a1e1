"""The cases that pytest has chosen, as a source for the process that runs them."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ConfigDict, TypeAdapter

from mc2_harness.cases.assignments import combinations
from mc2_harness.cases.case import Case
from mc2_harness.engine.books import WorkbookSource
from mc2_harness.engine.config import RunConfig, Warn
from mc2_harness.errors import InputError


class Wanted(BaseModel):
    """A row of a workbook, or the words of a --set."""

    model_config = ConfigDict(frozen=True)

    op: str
    workbook: str = ""
    sheet: str
    number: int
    words: tuple[str, ...] = ()


WANTED = TypeAdapter(list[Wanted])


@dataclass(frozen=True)
class WantedSource:
    path: Path
    is_mixed = False

    @property
    def words(self) -> tuple[str, ...]:
        return "--given-cases", str(self.path)

    def cases(self, config: RunConfig, warn: Warn) -> list[Case]:
        try:
            wanted = WANTED.validate_json(self.path.read_bytes())
        except (OSError, ValueError):
            raise InputError(f"cannot read the cases that pytest left in {self.path}") from None
        sheets: dict[tuple[str, str], list[tuple[int, int]]] = {}
        for each in (each for each in wanted if each.workbook):
            sheets.setdefault((each.workbook, each.sheet), []).append((each.number, each.number))
        cases = [
            case
            for (workbook, sheet), spans in sheets.items()
            for case in WorkbookSource((Path(workbook),), (sheet,), spans).cases(config, warn)
        ]
        return cases + [_listed_case(each, config, warn) for each in wanted if not each.workbook]


def _listed_case(wanted: Wanted, config: RunConfig, warn: Warn) -> Case:
    """A bad entry costs only its own test."""
    operators = config.operators
    from mc2_harness.op_interface.loading import operator_called
    from mc2_harness.tools.generate.operator_cases import assigned_cases

    op = operator_called(wanted.op, operators)
    try:
        [case] = assigned_cases(op, combinations(wanted.words)[:1], config.ranks_asked_for, warn)
    except InputError as error:
        case = Case(op=op.name, name=" ".join(wanted.words), cells={}, not_run=("ERROR", str(error)))
    origin = case.origin.model_copy(update={"sheet": wanted.sheet, "number": wanted.number})
    return case.model_copy(update={"origin": origin})
