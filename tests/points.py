"""A case from a point of an operator's space."""

from mc2_harness.cases.case import Case
from mc2_harness.op_interface.points import example_cells, filled, label_of
from mc2_harness.op_interface.space import Example


def row_of(op, case, **cells):
    """`cells` are written over the case's own."""
    example = case if isinstance(case, Example) else Example(label_of(op, filled(op, case)), case)
    return Case.of(example_cells(op, example) | cells)
