"""From a parsed cell to each kind of value that a column holds. Every refusal is a `CellError`."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

from mc2_harness.cases.cells import CellError

DATA_KINDS = ("uniform", "normal", "outliers", "edges")
DTYPE_ALIASES = {
    "fp16": ("float16", "half", "f16"),
    "bf16": ("bfloat16", "bfp16"),
    "fp32": ("float32", "float", "f32"),
    "int8": (),
    "int32": (),
    "int64": ("long",),
    "uint64": (),
    "int4": (),
    "fp8_e4m3fn": ("float8_e4m3fn", "float8_e4m3", "fp8_e4m3", "e4m3fn", "e4m3"),
    "fp8_e5m2": ("float8_e5m2", "e5m2"),
    "fp8_e8m0": ("float8_e8m0", "float8_e8m0fnu", "fp8_e8m0fnu", "e8m0"),
    "hif8": ("hifloat8", "hifp8"),
    "fp4_e2m1": ("float4_e2m1", "float4_e2m1fn", "float4_e2m1fn_x2", "fp4_e2m1fn", "e2m1"),
    "fp4_e1m2": ("float4_e1m2", "float4_e1m2fn", "float4_e1m2fn_x2", "fp4_e1m2fn", "e1m2"),
}
ABSENT_RANGE = (-1.0, 1.0)

_CANONICAL = {alias: name for name, aliases in DTYPE_ALIASES.items() for alias in (name, *aliases)}
_DTYPE_PREFIX = re.compile(r"^((torch|torch_npu|np|numpy|ml_dtypes|en_dtypes)\.|dt_|acl_)")
_SWITCHES = dict.fromkeys(("1", "1.0", "true", "yes", "y", "on", "是"), True) | dict.fromkeys(
    ("0", "0.0", "false", "no", "n", "off", "否"), False
)
_SEQUENCES = (list, tuple)
_ABSENT: tuple[object, ...] = (None, [], (), "", "None", "none", "null")


def switch(value: object) -> bool:
    meaning = _SWITCHES.get(str(value).strip().lower())
    if meaning is None:
        raise CellError(value, "1 or 0, true or false, yes or no")
    return meaning


def integer(value: object) -> int:
    if type(value) is int:
        return value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str) and re.fullmatch(r"[+-]?[0-9]{1,30}", value):
        return int(value)
    raise CellError(value, "a whole number")


def word(value: object) -> str:
    if isinstance(value, _SEQUENCES):
        raise CellError(value, "one word")
    return str(value).strip().lower()


def integers(value: object) -> tuple[int, ...]:
    return tuple([integer(item) for item in _entries(value)])


def rank_lists(value: object) -> tuple[tuple[int, ...], ...]:
    return tuple(_naturals(group, "a list of ranks such as [0,1], none negative") for group in _lists(value))


def shape(value: object) -> tuple[int, ...]:
    return _naturals(_unwrapped(value), "a shape such as [128,512]: whole numbers, none negative")


def shapes(value: object) -> tuple[tuple[int, ...], ...]:
    """The shape of an absent tensor is ()."""
    return tuple([() if _absent(entry) else shape(entry) for entry in _lists(value)])


def dtype(value: object) -> str:
    entries = _entries(value)
    name = _canonical(entries[0]) if len(entries) == 1 and isinstance(entries[0], str) else None
    if name is None:
        raise CellError(value, f"a dtype: {', '.join(DTYPE_ALIASES)}")
    return name


def dtypes(value: object) -> tuple[str, ...]:
    """An absent tensor takes the first tensor's dtype."""
    entries = _entries(value)
    return tuple([dtype(entries[0] if _absent(entry) else entry) for entry in entries])


def value_range(value: object) -> tuple[float, float]:
    match value:  # The usual spelling, at a fifth of the cost.
        case (int() | float() as first, int() | float() as second) if first <= second:
            if bool not in (type(first), type(second)):
                return float(first), float(second)
    bounds = _entries(_unwrapped(value))
    try:
        low, high = map(_bound, bounds)
    except ValueError:
        raise CellError(
            value, "a range of two numbers such as (-1,1), where nan and inf are allowed"
        ) from None
    if low > high and math.isfinite(low) and math.isfinite(high):
        raise CellError(value, "a range with its lower bound first")
    return low, high


def value_ranges(value: object) -> tuple[tuple[float, float], ...]:
    return tuple([ABSENT_RANGE if _absent(entry) else value_range(entry) for entry in _lists(value)])


def graph_type(value: object) -> int:
    """Only graph scenes read this column, so nothing in it stops a case."""
    with suppress(CellError):
        return integer(value)
    return 0


def group_size(value: object) -> int | None:
    """0 means no group, as it does for --ep and --tp."""
    size = 0 if value is None else integer(value)
    if size < 0:
        raise CellError(value, "a number of ranks")
    return size or None


@lru_cache(maxsize=256)
def _canonical(spelling: str) -> str | None:
    return _CANONICAL.get(_DTYPE_PREFIX.sub("", spelling.strip().lower()))


def _bound(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise ValueError(value)
    return float(value)


def _naturals(value: object, expected: str) -> tuple[int, ...]:
    try:
        numbers = integers(value)
    except CellError:
        raise CellError(value, expected) from None
    if numbers and min(numbers) < 0:
        raise CellError(value, expected)
    return numbers


def _absent(entry: object) -> bool:
    return entry in _ABSENT


def _entries(value: object) -> Sequence[object]:
    """One value needs no brackets."""
    return value if isinstance(value, _SEQUENCES) else (value,)


def _lists(value: object) -> Sequence[object]:
    """One list needs no outer brackets."""
    entries = _entries(value)
    return entries if not entries or any(isinstance(entry, _SEQUENCES) for entry in entries) else (value,)


def _unwrapped(value: object) -> object:
    """One list may have outer brackets."""
    entries = _entries(value)
    return entries[0] if len(entries) == 1 and isinstance(entries[0], _SEQUENCES) else value
