"""Rows of the quantised operators, for the tests."""

from mc2_harness.op_interface.placement import placed
from mc2_harness.op_interface.space import Example
from op_class.registry import operators
from tests.points import row_of

PLAIN_V2, WEIGHT = "aclnnMatmulAllReduceV2", "aclnnWeightQuantMatmulAllReduce"
V1, V2, V3, V4 = (f"aclnnQuantMatmulAllReduce{version}" for version in ("", "V2", "V3", "V4"))
GATHER, SCATTER = "aclnnAllGatherMatmulV2", "aclnnMatmulReduceScatterV2"
BATCH, SUM, SHARE = "aclnnAllGatherQuantBatchMatMul", "aclnnQuantAllReduce", "aclnnQuantReduceScatter"
NAMES = (PLAIN_V2, V1, V2, V3, V4, WEIGHT, GATHER, SCATTER, BATCH, SUM, SHARE)
E4M3, E5M2 = "fp8_e4m3fn", "fp8_e5m2"


def operator_at(name, point, **cells):
    """On two ranks, and not yet checked. `cells` are written over the point's."""
    op = operators()[name]
    return placed(op.from_row(row_of(op, Example("case", point), **cells)), 2)
