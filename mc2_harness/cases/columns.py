"""Typed columns: an operator declares its own as fields of a `Columns` subclass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    ValidationError,
    field_validator,
)
from pydantic_core import CoreSchema, core_schema

from mc2_harness.cases import values
from mc2_harness.cases.arithmetic import WORDS, words_in
from mc2_harness.cases.case import Case
from mc2_harness.cases.cells import MAX_LENGTH, Cell, CellError, excerpt, format_cell, parse_cell
from mc2_harness.cases.headers import meant_column
from mc2_harness.errors import InputError

DTYPES = tuple(values.DTYPE_ALIASES)

# Most cells of a large sheet repeat. Validation copies the lists, so rows can share them.
_parse_once = lru_cache(maxsize=4096)(parse_cell)

_Self = TypeVar("_Self", bound="Columns")


class ColumnError(InputError):
    """Something is wrong with a column, or with no one column, of a row that the raiser need not know."""

    def __init__(self, column: str | None, message: str) -> None:
        super().__init__(column, message)
        self.column, self.message = column, message

    def __str__(self) -> str:
        return f"{self.column}: {self.message}" if self.column else self.message


class RowError(InputError):
    """A row cannot run. The text says where and why, on one line."""

    @classmethod
    def at(cls, row: Case, error: ColumnError) -> "RowError":
        return cls(f"{row.origin.locate(error.column)}: {' '.join(error.message.splitlines())}")


class OneOf:
    """A fixed choice, and a drop-down in Excel: `Annotated[Word, OneOf("sum", "max")]`.

    It narrows `Dtype` and `Integer` in the same way.
    """

    def __init__(self, *choices: str | int) -> None:
        self.choices = choices

    def __get_pydantic_core_schema__(self, source: object, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self._check, handler(source))

    def _check(self, value: object) -> object:
        if value is not None and value not in self.choices:
            raise CellError(value, f"one of {', '.join(map(str, self.choices))}")
        return value


Switch = Annotated[bool, BeforeValidator(values.switch), OneOf(0, 1)]
Integer = Annotated[int, BeforeValidator(values.integer)]
Integers = Annotated[tuple[int, ...], BeforeValidator(values.integers)]
Word = Annotated[str, BeforeValidator(values.word)]
Shape = Annotated[tuple[int, ...], BeforeValidator(values.shape)]
Shapes = Annotated[tuple[tuple[int, ...], ...], BeforeValidator(values.shapes)]
Dtype = Annotated[str, BeforeValidator(values.dtype), OneOf(*DTYPES)]
Dtypes = Annotated[tuple[str, ...], BeforeValidator(values.dtypes)]
Range = Annotated[tuple[float, float], BeforeValidator(values.value_range)]
Ranges = Annotated[tuple[tuple[float, float], ...], BeforeValidator(values.value_ranges)]
RankLists = Annotated[tuple[tuple[int, ...], ...], BeforeValidator(values.rank_lists)]
_GroupSize = Annotated[int | None, BeforeValidator(values.group_size)]


class Columns(BaseModel):
    """The columns that every operator has. A field of type `str` takes its cell as free text."""

    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_inf_nan="constants")

    case_name: str = Field(
        description="The name of the case in results and folders. It must be unique in its sheet."
    )
    world_size: Annotated[int, Field(ge=1), BeforeValidator(values.integer)] | None = Field(
        None, description="Number of ranks. Empty: all the ranks of the run."
    )
    seed: Annotated[int, Field(ge=0), BeforeValidator(values.integer)] | None = Field(
        None, description="Seed of the input data."
    )
    data: Annotated[Word, OneOf(*values.DATA_KINDS)] = Field(
        "uniform",
        description="The kind of input data. Only uniform uses the range columns. normal and outliers are "
        "like a model's data. edges has every quantised code, each dtype's minimum and maximum, "
        "zeros and NaN.",
    )
    graph_type: Annotated[int, BeforeValidator(values.graph_type)] = Field(
        0, description="In graph scenes, 2 means dynamic shapes. Any other value means static shapes."
    )
    ep_size: _GroupSize = Field(None, description="The number of ranks in each expert-parallel (EP) group.")
    tp_size: _GroupSize = Field(None, description="The number of ranks in each tensor-parallel (TP) group.")
    ep_ranks_list: RankLists | None = Field(
        None, description="The EP groups, such as [[0,2],[1,3]]. Empty: every tp_size-th rank."
    )
    tp_ranks_list: RankLists | None = Field(
        None, description="The TP groups, such as [[0,1],[2,3]]. Empty: consecutive ranks."
    )
    stress: Annotated[int, Field(ge=0), BeforeValidator(values.integer)] = Field(
        0,
        description="The number of extra calls, with no pause between them. Only for scenes that accept "
        "--stress.",
    )
    weight_same: Switch = Field(False, description="All ranks get equal weights.")
    subgroups: Annotated[int, Field(ge=1), BeforeValidator(values.integer)] = Field(
        1,
        description="The number of rank groups that each run the case. world_size is the size of one group.",
    )
    arithmetic: str = Field(
        "", description=f"How the kernel is designed to compute: any of {', '.join(WORDS)}, with commas."
    )
    expect_error: str | None = Field(
        None, description="For an illegal case: text that the error must contain."
    )

    @field_validator("arithmetic")
    @classmethod
    def _known_words(cls, text: str) -> str:
        return ",".join(words_in(text))

    def __copy__(self: _Self) -> _Self:
        """Without what a `cached_property` stored, since `model_copy` may go on to change a field."""
        copy = super().__copy__()
        for name in vars(copy).keys() - _field_names(type(self)):
            del vars(copy)[name]
        return copy

    @classmethod
    def from_row(cls: type[_Self], row: Case) -> _Self:
        """Raises `RowError` for the first thing that is wrong. An empty cell takes the field's default."""
        try:
            return cls.model_validate(_given(row, list_columns(cls)))
        except ColumnError as error:
            raise RowError.at(row, error) from None
        except ValidationError as error:
            raise RowError.at(row, _explain(error, row, cls)) from None


@dataclass(frozen=True)
class ColumnInfo:
    name: str
    description: str
    required: bool
    default: object
    choices: tuple[str, ...]
    free_text: bool

    @property
    def default_text(self) -> str:
        """The default as a cell spells it; empty when there is none."""
        if self.default is None:
            return ""
        return format_cell(int(self.default) if isinstance(self.default, bool) else self.default)


@cache
def list_columns(columns: type[Columns]) -> tuple[ColumnInfo, ...]:
    """The class's columns, common ones first."""
    listed = []
    for name, field in columns.model_fields.items():
        choices = list(_choices([field.annotation, *field.metadata]))
        listed.append(
            ColumnInfo(
                name=name,
                description=field.description or "",
                required=field.is_required(),
                default=None if field.is_required() else field.get_default(call_default_factory=True),
                choices=tuple(map(str, choices[-1])) if choices else (),
                free_text=field.annotation in (str, str | None) and not field.metadata,
            )
        )
    return tuple(listed)


@cache
def _field_names(columns: type[Columns]) -> frozenset[str]:
    return frozenset(columns.model_fields)


def _choices(annotations: Sequence[Any]) -> Iterator[Sequence[object]]:
    """The choices that a type declares, the narrowest last."""
    for annotation in annotations:
        if isinstance(annotation, OneOf):
            yield annotation.choices
        elif get_origin(annotation) is Literal:
            yield get_args(annotation)
        elif get_origin(annotation) not in (tuple, list):
            yield from _choices(get_args(annotation))


def _given(row: Case, columns: Sequence[ColumnInfo]) -> dict[str, Cell]:
    """The parsed cells that are not empty."""
    given: dict[str, Cell] = {"case_name": row.name}
    cells, problems = row.cells | row.overrides, row.problems
    for column in columns:
        name = column.name
        if name in problems:
            raise ColumnError(name, problems[name])
        raw = cells.get(name)
        if raw is None:
            continue
        value: Cell = raw
        if column.free_text and len(str(raw)) <= MAX_LENGTH:
            value = row.text(name)
        elif isinstance(raw, str):
            try:
                value = _parse_once(raw)
            except CellError as error:
                raise ColumnError(name, str(error)) from None
        if value is not None and (column.required or value not in ([], "")):
            given[name] = value
    return given


def _explain(error: ValidationError, row: Case, columns: type[Columns]) -> ColumnError:
    first = error.errors()[0]
    column = str(first["loc"][0]) if first["loc"] else None
    if first["type"] == "missing" and column and len(first["loc"]) == 1:
        if column in row.cells:
            return ColumnError(column, "found an empty cell, expected a value")
        guesses = {header: meant_column(header, columns.model_fields) for header in row.cells}
        typos = [header for header, meant in guesses.items() if meant and meant.column == column]
        hint = f". Is the header {typos[0]} meant to be {column}?" if typos else ""
        return ColumnError(column, f"found no such column, and this operator needs it{hint}")
    if first["type"] == "value_error":
        return ColumnError(column, str(first["ctx"]["error"]))
    expected = first["msg"].removeprefix("Input should be ")
    return ColumnError(column, f"found {excerpt(first['input'])}, expected {expected}")
