"""The EP and TP groups that both batched matmuls need, and CANN's limits on them."""

from math import gcd

from mc2_harness import Operator
from mc2_harness.op_interface.limits import Limit
from mc2_harness.op_interface.placement import layout_of
from mc2_harness.op_interface.space import Point
from op_class.common import require, world_sizes

GROUP_SIZES = world_sizes(2, 32)
MOST_EXPERTS = 512
SIZES_ARE_LISTED = Limit(
    "ep_size and tp_size are powers of two from 2 to 32", lambda op: set(sizes_of(op)) <= set(GROUP_SIZES)
)
IS_GRID = Limit("the ranks of a TP group host the same experts", lambda op: layout_of(op).is_grid)


def sizes_of(op: Operator) -> tuple[int, int]:
    for column in ("ep_size", "tp_size"):
        require(getattr(op, column), column, "give ep_size and tp_size, or --ep and --tp")
    return op.ep_size or 0, op.tp_size or 0


def sizes_for(point: Point) -> tuple[int, int]:
    """Where the ranks are too few for both groups, TP gives way."""
    tp = gcd(2 * point["tp"], point["ranks"]) // 2 or 1
    return point["ranks"] // tp, tp
