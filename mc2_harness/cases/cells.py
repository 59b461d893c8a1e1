"""The text of a cell as a value, and back. Cells are parsed, never run as code."""

import ast
import json
import math
import operator
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

Raw: TypeAlias = str | int | float | bool | None
Cell: TypeAlias = "bool | int | float | str | list[Cell] | tuple[Cell, ...] | None"

MAX_LENGTH = 10_000
MAX_NESTING = 32
MAX_ITEMS = 10_000
MAX_BITS = 128

# Not NFKC, which would read 10³ as 103.
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {
    ord(typed): ord(meant)
    for typed, meant in zip("【】“”‘’、−–\u3000\xa0\u202f\u200b\ufeff", "[]\"\"'',--     ", strict=True)
}
_PLAIN_LIST = re.compile(r"\[(?:[][, ]|[0-9]{1,18}\b)*")
_NOT_FINITE = {"nan": math.nan, "inf": math.inf, "infinity": math.inf}
_ARITHMETIC: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.BitOr: operator.or_,
}
_TOO_DEEP = f"at most {MAX_NESTING} levels of brackets and arithmetic"
_TOO_LARGE = f"numbers below 2**{MAX_BITS}"
_TOO_MANY = f"at most {MAX_ITEMS:,} items"


class CellError(ValueError):
    """A cell does not hold what it should."""

    def __init__(self, found: object, expected: str) -> None:
        super().__init__(found, expected)
        self.found, self.expected = found, expected

    def __str__(self) -> str:
        return f"found {excerpt(self.found)}, expected {self.expected}"


class _PastLimit(Exception):
    """The argument says what was expected."""


class _NotAValue(Exception):
    """The text is Python, but not the part of it that cells may use."""


def excerpt(value: object) -> str:
    """A value as a message quotes it: short, and on one line."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def plain_text(text: str) -> str:
    """The text with ASCII for what a Chinese keyboard or a word processor puts in its place."""
    return (text if text.isascii() else text.translate(_TO_ASCII)).strip()


def parse_cell(raw: Raw) -> Cell:
    """The value that a cell spells. Text that spells none stays text, unless it opens a bracket."""
    if not isinstance(raw, str):
        return raw
    if len(raw) > MAX_LENGTH:
        raise CellError(raw, f"at most {MAX_LENGTH:,} characters")
    text = plain_text(raw)
    if not text:
        return None
    # Shapes differ in every row, so no cache helps them, and JSON reads them much faster.
    if _PLAIN_LIST.fullmatch(text) and text.count("[") <= MAX_NESTING:
        with suppress(json.JSONDecodeError):
            return list(json.loads(text))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The compiler remarks on text such as "1in".
            return _value(ast.parse(text, mode="eval").body, MAX_NESTING)
    except _PastLimit as limit:
        raise CellError(raw, str(limit)) from None
    except (RecursionError, MemoryError):  # How the compiler reports its own limit.
        raise CellError(raw, _TOO_DEEP) from None
    except ArithmeticError:
        raise CellError(raw, "arithmetic that neither overflows nor divides by zero") from None
    except (SyntaxError, ValueError, TypeError, _NotAValue):
        if text[0] in "[(":
            raise CellError(raw, "numbers or words between commas, in brackets that match") from None
        return text


def format_cell(value: object) -> str:
    """The text that `parse_cell` reads as this value."""
    if isinstance(value, str) and value.isascii() and value.isidentifier() and parse_cell(value) == value:
        return value
    return _spell(value)


def raw_cell(value: object) -> Raw:
    """What a spreadsheet stores for a Python value. Text is taken to be a cell's text already."""
    if isinstance(value, str):
        return value.strip() or None
    if value is None:
        return None
    # A spreadsheet keeps 15 digits of a number.
    if isinstance(value, int | float) and abs(value) < 1e15 and float(f"{value:.15g}") == value:
        return int(value) if value == int(value) else value
    return format_cell(value)


def _spell(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_spell, value))}]"
    if isinstance(value, tuple):
        return f"({','.join(map(_spell, value))}{',' if len(value) == 1 else ''})"
    if isinstance(value, str):
        return repr(value) if value.translate(_TO_ASCII) == value else ascii(value)
    return str(value)


def _value(node: ast.expr, levels: int) -> Cell:
    if levels < 0:
        raise _PastLimit(_TOO_DEEP)
    match node:
        case ast.Constant(value=int() | float() | str() | None as constant):
            return _bounded(constant)
        case ast.List(elts=items):
            return _bounded([_value(item, levels - 1) for item in items])
        case ast.Tuple(elts=items):
            return _bounded(tuple(_value(item, levels - 1) for item in items))
        case ast.Name(id=word):
            return _NOT_FINITE.get(word.lower(), word)
        case ast.Attribute(value=ast.Name(id=module), attr=word):
            return _NOT_FINITE.get(word.lower(), f"{module}.{word}")
        case ast.Call(func=ast.Name(id="float"), args=[ast.Constant(value=str(number))], keywords=[]):
            return float(number)
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            magnitude = _value(operand, levels - 1)
            if isinstance(magnitude, int | float):
                return -magnitude if isinstance(sign, ast.USub) else magnitude
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
            return _bounded(_calculate(_value(left, levels - 1), op, _value(right, levels - 1)))
    raise _NotAValue


def _calculate(left: Cell, op: ast.operator, right: Cell) -> Cell:
    """Refuses a result that would be huge before any time goes into it."""
    if isinstance(left, str) or isinstance(right, str):
        raise _NotAValue
    if isinstance(op, ast.Pow | ast.LShift) and isinstance(right, int) and right > MAX_BITS:
        raise _PastLimit(_TOO_LARGE)
    for items, times in ((left, right), (right, left)):
        if isinstance(items, list | tuple) and isinstance(times, int) and _size(items) * times > MAX_ITEMS:
            raise _PastLimit(_TOO_MANY)
    result: Cell | complex = _ARITHMETIC[type(op)](left, right)
    if isinstance(result, complex):
        raise _NotAValue
    return result


def _bounded(value: Cell) -> Cell:
    if isinstance(value, int) and value.bit_length() > MAX_BITS:
        raise _PastLimit(_TOO_LARGE)
    if isinstance(value, list | tuple) and _size(value) > MAX_ITEMS:
        raise _PastLimit(_TOO_MANY)
    return value


def _size(items: list[Cell] | tuple[Cell, ...]) -> int:
    return len(items) + sum([_size(item) for item in items if isinstance(item, list | tuple)])
