"""Sorts an operator's inputs into products, so that data can be drawn whose results stay finite."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod

from torch import Tensor

from mc2_harness.tensors.specs import Role, TensorSpec, companion, swapped


@dataclass(frozen=True)
class Headroom:
    """What the data must leave room for."""

    ranks: int
    largest: float
    """The largest value that every result of the operator can hold."""
    products: Mapping[str, str]
    """For each input that only meets another input in a matmul: a label that they share."""
    linear: bool = True
    """False if some step could square a value, or mix the columns of a row."""
    carries_nan: bool = True
    """False if results are quantised. No document says what becomes of a NaN then."""


@dataclass(frozen=True)
class Factor:
    """An operand, scale or offset, seen as [..., lines, K]. A line is a row on the left, or else a column."""

    spec: TensorSpec
    is_left: bool
    k_step: int = 1
    """How many k share one entry. 0: all of them."""

    @property
    def shape(self) -> tuple[int, ...]:
        if not self.k_step:
            return prod(self.spec.shape), 1
        shape = (1, 1, *self.spec.shape)[-max(len(self.spec.shape), 2) :]
        return shape if self.is_left else swapped(shape)

    def logical(self, values: Tensor) -> Tensor:
        """From `shape` to the input's own."""
        return (values if self.is_left else values.mT).reshape(self.spec.shape)


@dataclass(frozen=True)
class Side:
    operand: Factor
    scale: Factor | None
    offset: Factor | None

    @property
    def is_quantised(self) -> bool:
        return self.operand.spec.format.bits <= 8

    @property
    def factors(self) -> list[Factor]:
        return [factor for factor in (self.operand, self.scale, self.offset) if factor]


@dataclass(frozen=True)
class Product:
    """One side alone if the operand meets no other input: DATA, or the weight of a second matmul."""

    name: str
    sides: tuple[Side, ...]

    @property
    def channels(self) -> int:
        """The length of the first side's K axis."""
        return max(self.sides[0].operand.shape[-1], 1)

    @property
    def depth(self) -> int:
        """How many products one result sums."""
        last = self.sides[-1].operand
        return 1 if last.spec.role is Role.DATA else max(last.shape[-1], 1)


def products_of(specs: Mapping[str, TensorSpec], labels: Mapping[str, str]) -> list[Product]:
    """A LEFT that meets several RIGHTs is in several products."""
    sides = _with_loose_scales(specs, [_side(spec, specs) for spec in specs.values() if _is_operand(spec)])
    pairs = [
        Product(labels[left.operand.spec.name], (left, right))
        for left in sides
        for right in sides
        if _meet(left.operand, right.operand, labels)
    ]
    alone = [side for side in sides if not any(side in pair.sides for pair in pairs)]
    return [*pairs, *(Product(side.operand.spec.name, (side,)) for side in alone)]


def other_inputs(specs: Mapping[str, TensorSpec], products: list[Product]) -> Iterator[TensorSpec]:
    """Addends, and factors such as a norm's gamma. Indices and calibrated scales are not drawn."""
    taken = {factor.spec.name for product in products for side in product.sides for factor in side.factors}
    for name, spec in specs.items():
        if name not in taken and spec.role not in (Role.INDEX, Role.CALIBRATED):
            yield spec


def _is_operand(spec: TensorSpec) -> bool:
    return spec.role in (Role.LEFT, Role.RIGHT, Role.DATA)


def _meet(left: Factor, right: Factor, labels: Mapping[str, str]) -> bool:
    """Where ranks join their x1 side by side, x2's K is a multiple of x1's."""
    if (left.spec.role, right.spec.role) != (Role.LEFT, Role.RIGHT):
        return False
    same_label = left.spec.name in labels and labels[left.spec.name] == labels.get(right.spec.name)
    return same_label and right.shape[-1] % max(left.shape[-1], 1) == 0


def _side(operand: TensorSpec, specs: Mapping[str, TensorSpec]) -> Side:
    is_left = operand.role is not Role.RIGHT

    def factor(role: Role) -> Factor | None:
        spec = companion(specs, operand.name, role)
        return Factor(spec, is_left, (spec.block or (0, 0))[is_left]) if spec else None

    return Side(Factor(operand, is_left), factor(Role.SCALE), factor(Role.OFFSET))


def _with_loose_scales(specs: Mapping[str, TensorSpec], sides: list[Side]) -> list[Side]:
    """Gives each quantised operand a scale that names no operand: at first by `weight`, then any."""
    loose = [spec for spec in specs.values() if spec.role is Role.SCALE and not spec.applies_to]
    for by_weight in (True, False):
        for index, side in enumerate(sides):
            is_left = side.operand.is_left
            fitting = [spec for spec in loose if not by_weight or spec.weight != is_left]
            if fitting and side.is_quantised and not side.scale:
                loose.remove(fitting[0])
                sides[index] = replace(side, scale=Factor(fitting[0], is_left, 0))
    return sides
