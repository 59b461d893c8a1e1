"""A case's sizes, options and inputs, as its record keeps them for pages and curves."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from mc2_harness.cases.cells import format_cell
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.space import Point
from mc2_harness.results.record import CaseForm, InputForm

_MOST_INPUTS = 8
# These columns do not change a timed call, or the record has them already.
_NOT_OPTIONS = ("case_name", "world_size", "seed", "graph_type", "stress", "expect_error", "arithmetic")


def form_of(operator: Operator) -> CaseForm:
    """As much as the case can tell. An illegal one may have inputs and no sizes, or neither."""
    form = CaseForm()
    # A mistake in these hooks is reported when the case is placed or run.
    with suppress(Exception):
        form.inputs = [
            InputForm(name=spec.name, shape=list(spec.shape), dtype=spec.format.name)
            for spec in islice(operator.inputs(0), _MOST_INPUTS)
        ]
    with suppress(Exception):
        point = operator.point()
        form.sizes = {name: int(point[name]) for name in operator.sizes}
        form.options = {name: _text(value) for name, value in _options(operator, point)}
    return form


def _options(operator: Operator, point: Point) -> Iterator[tuple[str, object]]:
    """The point's, and then each plain cell that the point does not explain."""
    yield from ((name, point[name]) for name, values in operator.options.items() if point[name] != values[0])
    cells = operator.cells({**point, "ranks": operator.ranks})
    explained = {name: cell for name, cell in cells.items() if cell is not None}
    for name, field in type(operator).model_fields.items():
        value = getattr(operator, name)
        is_plain = isinstance(value, int | float | str) and name not in _NOT_OPTIONS
        if is_plain and value != explained.get(name, field.default):
            yield name, value


def _text(value: object) -> str:
    return value if isinstance(value, str) else format_cell(int(value) if isinstance(value, bool) else value)
