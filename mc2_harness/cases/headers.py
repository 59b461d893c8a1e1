"""Which column a header was meant to be, when it is not that column's exact name."""

import re
from collections.abc import Collection
from difflib import SequenceMatcher
from typing import NamedTuple

_SIMILAR = 0.8
_SYNONYMS = {
    "偏置": " bias ",
    "转置": " trans ",
    "种子": " seed ",
    "transposed": "trans",
    "transpose": "trans",
}
# These say that a column is a switch, and not which switch.
_FILLER = re.compile("^(is|has|add|use|with|need|enable)(?=..)|(?<=..)(flag|enabled?|on)$")
_ABOUT_A_COLUMN = re.compile("note|remark|comment|desc|备注|说明")
# Usual headers of results, which are one letter away from a column's name.
_ORDINARY_WORDS = {"speed", "date"}


class Meant(NamedTuple):
    column: str
    is_certain: bool
    """Whether the header holds the column's whole name, with a note beside it."""


def meant_column(header: str, columns: Collection[str]) -> Meant | None:
    """The column that a header resembles most. `header` is spelt as `column_name` gives it."""
    for typed, usual in _SYNONYMS.items():
        header = header.replace(typed, usual)
    words = re.findall("[a-z0-9]+", header)[:20]
    # Any run of words may be the name. The rest is then a note.
    runs = {"".join(words[start:end]) for end in range(len(words) + 1) for start in range(end)}
    if named := [column for column in columns if _joined(column) in runs and len(column) > 1]:
        column = max(named, key=len)
        # One word, such as `seed`, can be in a header by chance.
        return Meant(column, "_" in column and not _ABOUT_A_COLUMN.search(header))
    runs -= _ORDINARY_WORDS
    scores = {column: max((_likeness(run, _joined(column)) for run in runs), default=0) for column in columns}
    column = max(scores, key=scores.__getitem__)
    return Meant(column, False) if scores[column] >= _SIMILAR else None


def _joined(column: str) -> str:
    return column.replace("_", "")


def _likeness(typed: str, name: str) -> float:
    return max(_ratio(typed, name), _ratio(_FILLER.sub("", typed), _FILLER.sub("", name)))


def _ratio(typed: str, name: str) -> float:
    # dp_size is not a misspelt tp_size, and x1_shape is not a misspelt x3_shape.
    if typed[:1] != name[:1] or re.findall(r"\d", typed) != re.findall(r"\d", name):
        return 0
    swapped_letters = sorted(typed) == sorted(name)
    return max(SequenceMatcher(None, typed, name).ratio(), _SIMILAR * swapped_letters)
