"""Fields that are both a workbook's column and an axis of the operator's space of cases."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import BeforeValidator, Field

from mc2_harness.cases import values
from mc2_harness.cases.cells import CellError
from mc2_harness.cases.columns import OneOf
from mc2_harness.op_interface.space import Size


@dataclass(frozen=True)
class Choice:
    values: tuple[object, ...]


def size(
    low: int = 1, high: int = 2**31 - 1, *, multiple: int = 1, divides_by_ranks: bool = False, doc: str = ""
) -> Any:
    """A dimension. A case outside the limits gets a warning and still runs.

    A size that must divide by the number of ranks, and does not, is an error.
    """
    limits = Size(low, high, multiple, divides_by_ranks)
    return _field(Field(description=doc or "A size."), limits, BeforeValidator(_natural))


def choice(*options: object, doc: str = "") -> Any:
    """One of some words, numbers or switches. The first is the default, and should be the plainest."""
    default = options[0] if options else None
    read = BeforeValidator(partial(_chosen, options))
    drop_down = (
        [OneOf(*map(_as_cell, options))] if all(isinstance(each, str | int) for each in options) else []
    )
    return _field(Field(default, description=doc or "An option."), Choice(options), read, *drop_down)


def _field(field: Any, *metadata: object) -> Any:
    field.metadata.extend(metadata)
    return field


def _natural(cell: object) -> int:
    if (number := values.integer(cell)) < 0:
        raise CellError(cell, "a size, which is not negative")
    return number


def _as_cell(option: Any) -> Any:
    return int(option) if isinstance(option, bool) else option


def _chosen(options: tuple[object, ...], cell: object) -> object:
    for option in options:
        if _means(cell, option):
            return option
    raise CellError(cell, f"one of {', '.join(str(_as_cell(option)) for option in options)}")


def _means(cell: object, option: object) -> bool:
    """Switches and dtypes have the same spellings as in every other column."""
    try:
        if isinstance(option, bool):
            return values.switch(cell) is option
        if option in values.DTYPE_ALIASES:
            return values.dtype(cell) == option
    except CellError:
        return False
    spelled = tuple(cell) if isinstance(cell, list) else cell
    return spelled == option or str(spelled).lower() == str(option).lower()
