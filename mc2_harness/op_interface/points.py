"""From a point of an operator's space, or one of its examples, to a row of its workbook."""

import re
from collections.abc import Mapping

from mc2_harness.cases.case import Case
from mc2_harness.errors import InputError
from mc2_harness.op_interface.extras import class_extras_of
from mc2_harness.op_interface.mistakes import OperatorError
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.placement import layout_of, placed, validate
from mc2_harness.op_interface.space import Example, Point, Size

Cells = dict[str, object]

# A row with an empty world_size fits each of these.
WORLD_SIZES = (2, 4, 8, 16)
_MODEST_SIZES = {"k": 300, "n": 72}
_OTHER_SIZES = 24
# A size that cannot pass this counts things, such as experts or groups.
_COUNT_LIMIT, _COUNT = 64, 2


def filled(op: type[Operator], point: Point) -> Point:
    """With a value for the ranks, and for every size and option."""
    ranks = point.get("ranks") or WORLD_SIZES[-1]
    sizes = {name: size.least(ranks) for name, size in op.sizes.items()}
    return {**sizes, **{name: values[0] for name, values in op.options.items()}, **point, "ranks": ranks}


def modest_point(op: type[Operator], ranks: int) -> Point:
    """A small case that is still large enough to show a fault."""
    sizes = {name: _modest(name, size, ranks) for name, size in op.sizes.items()}
    extras = class_extras_of(op)
    return extras.fitted(filled(op, {"ranks": ranks, **sizes}), extras.least_budget_mb * 2**20)


def _modest(name: str, size: Size, ranks: int) -> int:
    wanted = _COUNT if size.high <= _COUNT_LIMIT else _MODEST_SIZES.get(name, _OTHER_SIZES)
    step = size.step(ranks)
    return min(max(-(-wanted // step) * step, size.least(ranks)), size.most(ranks))


def fixes_ranks(op: type[Operator], point: Point) -> bool:
    """Whether the point's cells differ with the number of ranks."""
    whole = filled(op, point)
    return len({repr(op.cells({**whole, "ranks": ranks})) for ranks in WORLD_SIZES}) > 1


def cells_of(op: type[Operator], point: Point) -> Cells:
    """Its world_size is the point's "ranks". With none it is empty, or 2 if the other cells depend on it."""
    ranks = point.get("ranks") or (WORLD_SIZES[0] if fixes_ranks(op, point) else None)
    return {"world_size": ranks, **op.cells(filled(op, {**point, "ranks": ranks}))}


def example_cells(op: type[Operator], example: Example) -> Cells:
    return {"case_name": case_name(op, example.label), **cells_of(op, example.point), **(example.cells or {})}


def legal(op: type[Operator], cells: Mapping[str, object], ranks: int) -> Operator | None:
    """The row in a run of so many ranks, or on as many as it asks for. None if it could not run."""
    try:
        operator = placed(op.from_row(Case.of(cells)), ranks)
        _ = layout_of(operator)
        validate(operator)
    except OperatorError:
        raise
    except InputError:
        return None
    return operator


def case_name(op: type[Operator], label: str) -> str:
    """It starts with the operator's initials, because some output folders bear only the case's name."""
    return f"{re.sub('[^A-Z0-9]', '', op.name).lower() or op.name}_{label}"


def label_of(op: type[Operator], point: Point) -> str:
    """Such as bf16_transposed_m33_k257_n129: the first option, others that are not plain, and the sizes."""
    words = []
    for index, (name, values) in enumerate(op.options.items()):
        value = point.get(name, values[0])
        if value != values[0] or (index == 0 and isinstance(value, str)):
            words.append(_word(name, value))
    words += [_word(name, point[name]) for name in op.sizes]
    return re.sub(r"\W+", "_", "_".join(words)).strip("_") or "plain"


def _word(name: str, value: object) -> str:
    if value is None or isinstance(value, bool):
        return name if value else f"no_{name}"
    if isinstance(value, tuple):
        return "_".join(map(str, value))
    return value if isinstance(value, str) else f"{name}{'_' * name[-1].isdigit()}{value}"
