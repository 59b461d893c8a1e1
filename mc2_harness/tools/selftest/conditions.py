"""Which cases can have a seeded fault."""

from collections.abc import Callable

import torch
from torch import Tensor

from mc2_harness.op_interface.pairs import Pairs
from mc2_harness.tensors.formats import BF16, FP16, FP32
from mc2_harness.tensors.specs import Role, TensorSpec
from mc2_harness.tools.selftest.injector import FaultInjector

Applies = Callable[[FaultInjector], object]
OPERANDS = (Role.LEFT, Role.RIGHT)


def always(_: FaultInjector) -> bool:
    return True


def has(role: Role) -> Applies:
    return lambda injector: injector.with_role(role)


def several_ranks(injector: FaultInjector) -> bool:
    return injector.group.size > 1


def several_rows(injector: FaultInjector) -> bool:
    """More than one from each rank: otherwise a row is a rank's whole block."""
    return injector.rows >= 2 * injector.group.size


def gathers_plain_rows(injector: FaultInjector) -> bool:
    return several_ranks(injector) and injector.traits.gathers_rows and not injector.with_role(Role.SCALE)


def interleaves_ranks(injector: FaultInjector) -> bool:
    """Whether its output's rows are ordered by batch, expert or index first, and by rank only then."""
    batched = (Role.LEFT, Role.RIGHT) if injector.traits.gathers_rows else (Role.RIGHT,)
    return bool(injector.with_role(Role.INDEX)) or any(
        len(spec.shape) > 2 for spec in injector.with_role(*batched)
    )


def pairs_of(injector: FaultInjector) -> Pairs | None:
    return injector.operator.pairs(injector.group.rank)


def lists_arrivals(injector: FaultInjector) -> bool:
    pairs = pairs_of(injector)
    return pairs is not None and pairs.arrivals is not None


def sums_pairs(injector: FaultInjector) -> bool:
    pairs = pairs_of(injector)
    return pairs is not None and bool(pairs.weights)


def gives_floats(injector: FaultInjector) -> bool:
    return injector.format in (FP16, BF16, FP32)


def holds(is_special: Callable[[Tensor, TensorSpec], Tensor]) -> Applies:
    """Whether the case's own data has such a value in an operand."""

    def applies(injector: FaultInjector) -> bool:
        drawn, operands = injector.random_inputs(calibrated=False), injector.with_role(*OPERANDS)
        return injector.group.anyone(any(is_special(drawn[spec.name], spec).any() for spec in operands))

    return applies


def is_lowest_code(values: Tensor, spec: TensorSpec) -> Tensor:
    return (values == -spec.format.largest - 1) & (not spec.format.is_float)


def is_subnormal(values: Tensor, spec: TensorSpec) -> Tensor:
    is_low: Tensor = (values != 0) & (values.abs() < spec.format.smallest * 2**spec.format.mantissa_bits)
    return is_low if spec.format.is_float and spec.format.bits <= 8 else torch.zeros_like(is_low)


def wide_operands(injector: FaultInjector) -> bool:
    """Not one that the operator itself quantises before its matmul."""
    traits = injector.traits
    keeps_all_wide = traits.headroom.carries_nan
    lefts = injector.with_role(Role.LEFT)
    return any(spec.format.bits >= 16 and (keeps_all_wide or spec.name in traits.products) for spec in lefts)
