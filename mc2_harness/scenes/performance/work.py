"""Counts a case's arithmetic and traffic from its golden, so that no operator has to state them."""

from collections.abc import Callable
from typing import Any

from mc2_harness.golden.cascade import Cascade
from mc2_harness.golden.values import Value
from mc2_harness.results.timing_statistics import Collective, Work, bus_bytes
from mc2_harness.verdict.rank_case import RankCase
from mc2_harness.verdict.uploads import Upload

Operation = Callable[..., Value]

# Each counter below sets the total rather than adding to it, because one operation may be built from another.


def _multiplying(operation: Operation) -> Operation:
    def counted(ops: "_Counting", left: Value, *operands: Any, **options: Any) -> Value:
        before = ops.work.flops
        product = operation(ops, left, *operands, **options)
        depth = left.data.shape[-1] * (8 * left.data.element_size() // left.format.bits)
        ops.work.flops = before + 2 * product.data.numel() * depth
        return product

    return counted


def _communicating(operation: Operation, collective: Collective) -> Operation:
    def counted(ops: "_Counting", sent: Value, *operands: Any, **options: Any) -> Value:
        before = ops.work.bus_bytes
        received = operation(ops, sent, *operands, **options)
        size = (received if collective == "all_gather" else sent).data.nbytes
        ops.work.bus_bytes = before + bus_bytes(collective, size, ops.group.size)
        return received

    return counted


class _Counting(Cascade):
    work: Work

    matmul = _multiplying(Cascade.matmul)
    quant_matmul = _multiplying(Cascade.quant_matmul)
    weight_quant_matmul = _multiplying(Cascade.weight_quant_matmul)
    grouped_matmul = _multiplying(Cascade.grouped_matmul)
    all_reduce = _communicating(Cascade.all_reduce, "all_reduce")
    reduce_scatter = _communicating(Cascade.reduce_scatter, "reduce_scatter")
    all_gather = _communicating(Cascade.all_gather, "all_gather")
    all_to_all = _communicating(Cascade.all_to_all, "all_to_all")
    all_to_all_v = _communicating(Cascade.all_to_all_v, "all_to_all")


def count_work(case: RankCase, upload: Upload) -> Work:
    """Runs the cascade once."""
    ops = _Counting(case.group, case.device)
    ops.work = Work()
    case.operator.golden(upload.values(), ops)
    return ops.work
