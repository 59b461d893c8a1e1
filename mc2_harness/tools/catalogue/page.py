"""Lays out docs/operators.md: an index, and then one section for each family of operators."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from mc2_harness.cases.columns import Columns, list_columns
from mc2_harness.op_interface.extras import class_extras_of
from mc2_harness.op_interface.loading import Operators
from mc2_harness.op_interface.operator import Operator
from mc2_harness.tools.catalogue.facts import facts, meaning, summary, when_empty

_Family = Sequence[type[Operator]]
_Row = tuple[str, str, str]

_PREFACE = """# Operators

Find your operator in the table below. `mc2-test ops OP` prints the same facts for one operator.
Do not edit this page: `script/write_workbooks.py` generates it.
"""
_LEGEND = """## How to read this page

| Item | Meaning |
| --- | --- |
| Entry | The Python function or class that the tool calls |
| Chips, Sizes, Limits | [What CANN accepts](workbooks.md#canns-limits). A case outside them still runs |
| Options | The modes that `mc2-test generate` combines |
| Columns | Columns in addition to [the common ones](workbooks.md#columns-of-every-operator) |
| When empty | The value that an empty cell stands for |
| Meaning | For a switch such as `is_bias`: what happens when the cell is 1 |
| W | The number of ranks |
| Row block r | Split the rows into W equal blocks. Row block r is block number r. Column blocks are similar |
"""
_COLUMN_HEADER = ("Column", "When empty", "Meaning")
# A shorter list of limits is easier to read again than to look up.
_FEWEST_LINKED_LIMITS = 4


def manual_page(operators: Operators) -> str:
    families = defaultdict[str, list[type[Operator]]](list)
    for op in sorted(operators.values(), key=lambda op: (_package(op), op.name)):
        families[_package(op)].append(op)
    index = [
        (_link(_title(package)) if op is family[0] else "", _link(op.name), ", ".join(op.chips), summary(op))
        for package, family in families.items()
        for op in family
    ]
    parts = [_PREFACE, _table(("Family", "Operator", "Chips", "Computes"), index), _LEGEND]
    for package, family in families.items():
        parts += _family_parts(package, family)
    return "\n".join(parts)


def _family_parts(package: str, family: _Family) -> Iterator[str]:
    title, shared = _title(package), _shared_columns(family)
    yield f"## {title}\n"
    yield f"{sys.modules[package].__doc__}\n"
    for op in family:
        yield from _operator_parts(op, family)
        rows = _columns(op)
        if names := [row[0] for row in rows if row in shared]:
            yield f"Columns (see {_link(f'{title}: shared columns')}): {', '.join(names)}.\n"
        if own := [row for row in rows if row not in shared]:
            yield _table(_COLUMN_HEADER, own)
    if shared:
        yield f"### {title}: shared columns\n"
        yield "Each operator above lists which of these columns it has.\n"
        yield _table(_COLUMN_HEADER, shared)


def _operator_parts(op: type[Operator], family: _Family) -> Iterator[str]:
    yield f"### {op.name}\n"
    yield f"{summary(op)}\n"
    lines = []
    for label, text in facts(op).items():
        items = _limit_items(op, family) if label == "Limits" else text.split("; ")
        is_list = label in ("Limits", "Options") and len(items) > 1
        lines += (
            [f"- {label}:", *(f"  - {item}" for item in items)]
            if is_list
            else [f"- {label}: {'; '.join(items)}"]
        )
    yield "\n".join(lines) + "\n"


def _limit_items(op: type[Operator], family: _Family) -> list[str]:
    """Links to the longest list of another operator that is a part of this one's."""
    own = _limits(op)
    contained = [
        other
        for other in family
        if set(_limits(other)) < set(own) or (_limits(other) == own and other.name < op.name)
    ]
    base = max(contained, key=lambda other: len(_limits(other)), default=None)
    if base is None or len(_limits(base)) < _FEWEST_LINKED_LIMITS:
        return own
    return [f"all limits of {_link(base.name)}", *(limit for limit in own if limit not in _limits(base))]


def _limits(op: type[Operator]) -> list[str]:
    return [str(limit) for limit in class_extras_of(op).limits]


def _columns(op: type[Operator]) -> list[_Row]:
    own = (column for column in list_columns(op) if column.name not in Columns.model_fields)
    return [(f"`{column.name}`", when_empty(column), meaning(column)) for column in own]


def _shared_columns(family: _Family) -> list[_Row]:
    """Of a name with several meanings, only the most common one is shared."""
    uses = Counter(row for op in family for row in _columns(op))
    usual = {row[0]: row for row, _ in reversed(uses.most_common())}
    return [row for row, count in uses.items() if count > 1 and usual[row[0]] == row]


def _package(op: type[Operator]) -> str:
    return op.__module__.rpartition(".")[0] or op.__module__


def _title(package: str) -> str:
    return f"Family {package.rpartition('.')[2]}"


def _link(heading: str) -> str:
    return f"[{heading.removeprefix('Family ')}](#{heading.lower().replace(':', '').replace(' ', '-')})"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines)
