"""Rows of the routing, grouped, all-to-all and Engram operators, for the tests."""

from mc2_harness.op_interface.placement import placed, validate
from mc2_harness.op_interface.space import Example
from op_class.registry import operators
from tests.points import row_of

DISPATCH, COMBINE = "aclnnAlltoAllvGroupedMatMul", "aclnnGroupedMatMulAlltoAllv"
GROUPED, BATCHED = "aclnnGroupedMatMulAllReduce", "aclnnAlltoAllAllGatherBatchMatMul"
MATMUL_FIRST, EXCHANGE_FIRST = "aclnnMatmulAlltoAll", "aclnnAlltoAllMatmul"
FETCH, GRADIENT = "EngramFetch", "EngramFetchGrad"
NAMES = (DISPATCH, COMBINE, GROUPED, BATCHED, MATMUL_FIRST, EXCHANGE_FIRST, FETCH, GRADIENT)


def checked(name, point, **cells):
    """On the point's ranks, or on two. `cells` are written over the point's."""
    op, point = operators()[name], {"ranks": 2} | point
    operator = placed(op.from_row(row_of(op, Example("case", point), **cells)), point["ranks"])
    validate(operator)
    return operator
