"""The words of one --set: KEY=VALUE pairs, whose lists of values multiply out."""

import re
from collections.abc import Sequence
from itertools import product
from math import prod

from mc2_harness.cases.cells import excerpt, plain_text
from mc2_harness.cases.names import column_name
from mc2_harness.errors import InputError

MOST_COMBINATIONS = 10_000

_RANGE = re.compile(r"(-?\d{1,18})\s*\.\.\s*(-?\d{1,18})")
_QUOTED_OR_MARK = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[][(),]""")


def combinations(words: Sequence[str]) -> list[dict[str, str]]:
    """Each value is the text of a cell. The last key changes fastest."""
    choices: dict[str, list[str]] = {}
    for word in words:
        key, _, text = plain_text(word).partition("=")
        key, values = column_name(key), _split(text)
        if not (key and all(values)):
            raise InputError(f"--set {excerpt(word)}: expected KEY=VALUE or KEY=VALUE,VALUE")
        if key in choices:
            raise InputError(f"--set gives {key} twice: put a comma between its values")
        choices[key] = [each for value in values for each in _expanded(key, value)]
    if (count := prod(map(len, choices.values()))) > MOST_COMBINATIONS:
        raise InputError(f"--set gives {count:,} cases, and the limit is {MOST_COMBINATIONS:,}")
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


def _expanded(key: str, value: str) -> list[str]:
    """`16..100` doubles from the first number and ends with the last: 16, 32, 64, 100."""
    if not (found := _RANGE.fullmatch(value)):
        return [value]
    first, last = map(int, found.groups())
    if not 0 < first <= last:
        raise InputError(f"--set {key}={value}: a range doubles, so it must start above 0 and go upwards")
    doubled = (first << step for step in range(last.bit_length()))
    return [*(str(size) for size in doubled if size < last), str(last)]


def _split(text: str) -> list[str]:
    """At the commas outside brackets and quotes."""
    values, start, depth = [], 0, 0
    for mark in _QUOTED_OR_MARK.finditer(text):
        depth += (mark[0] in "[(") - (mark[0] in "])")
        if mark[0] == "," and depth == 0:
            values.append(text[start : mark.start()])
            start = mark.end()
    return [value.strip() for value in (*values, text[start:])]
