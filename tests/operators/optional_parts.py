"""Which shipped operators have the parts that are optional."""

from functools import cache

from mc2_harness.op_interface.extras import extras_of
from mc2_harness.op_interface.points import cells_of, legal, modest_point
from mc2_harness.tensors.specs import Role
from op_class.registry import operators

RANKS = 4


def _plain_case(name):
    op = operators()[name]
    return legal(op, cells_of(op, modest_point(op, RANKS)), RANKS)


@cache
def with_cpp_golden():
    return [name for name in operators() if extras_of(_plain_case(name)).saved_form(0, None).golden]


def has_matmul(name):
    return any(spec.role is Role.RIGHT for spec in _plain_case(name).inputs(0))
