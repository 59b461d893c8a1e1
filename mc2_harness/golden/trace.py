"""A golden run on shapes alone. It finds mistakes before any rank starts, and measures the work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from numpy.typing import ArrayLike

from mc2_harness.golden import applying
from mc2_harness.golden.moves import Rearrange, keeps_columns, moved_shape, stand_in
from mc2_harness.golden.quantising import CODE_FORMATS
from mc2_harness.golden.small_ops import ACTIVATIONS
from mc2_harness.golden.values import Index, as_index
from mc2_harness.tensors.formats import (
    BF16,
    E8M0,
    FP16,
    FP32,
    INT8,
    MX_BLOCK,
    PACKED_SCALE,
    Dtype,
    Format,
    as_format,
)

Shape = tuple[int, ...]
# Up to so many elements, running a function is quicker than loading the meta device.
_MOST_APPLIED_ELEMENTS = 1 << 18
_MOST_INSPECTED_ELEMENTS = 1 << 28


@dataclass
class Observations:
    """What the steps of one golden have shown so far."""

    computed_elements: int = 0
    multiplications: int = 0
    mixes_columns: bool = False
    applies: bool = False
    chains_products: bool = False
    is_lossy: bool = False
    gathers_rows: bool = False
    unread_inputs: set[str] = field(default_factory=set)
    formats: set[Format] = field(default_factory=set)
    """Of the computed values, and of those that travel in fewer bits."""
    elementwise: set[str] = field(default_factory=set)
    """The inputs that `add` or `apply` takes."""
    meetings: list[tuple[frozenset[str], frozenset[str]]] = field(default_factory=list)
    """For each product of two inputs: the names on its left, and those on its right."""


class Traced:
    """A value as authors may know it. Whatever else they ask of it is refused."""

    def __init__(
        self, shape: Sequence[int], number_format: Format, seen: Observations, inputs: frozenset[str] | None
    ) -> None:
        self.shape, self.format = tuple(shape), number_format
        self._seen = seen
        self._inputs = inputs
        """The inputs that it is a copy of. None if it is computed."""
        self._is_gathered = self._is_partial = False
        if inputs is None:
            seen.formats.add(number_format)

    def map(self, rearrange: Rearrange) -> "Traced":
        moved = moved_shape(rearrange, _checked(self).shape)
        if not moved:
            raise TypeError("map must leave at least one axis")
        if self._inputs is None and not self._seen.mixes_columns:
            self._seen.mixes_columns = not keeps_columns(rearrange, self.shape, moved)
        return self._reshaped(moved)

    def _reshaped(self, shape: Sequence[int], number_format: Format | None = None) -> "Traced":
        reshaped = Traced(shape, number_format or self.format, self._seen, self._inputs)
        reshaped._is_gathered = self._is_gathered
        return reshaped

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a golden's value has no `{name}`. Compute with ops.apply, and move with .map")

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a golden's value is not a tensor. Compute with ops.apply, and move with .map")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __matmul__ = _refuse
    __neg__ = __pow__ = __getitem__ = _refuse

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise TypeError("torch cannot take a golden's value. Compute with ops.apply, and move with .map")


class Place(NamedTuple):
    """Stands for a group of ranks."""

    rank: int
    size: int


class Trace:
    """Has each step of SmallOps."""

    def __init__(self, group: Place, seen: Observations, ep_and_tp: Sequence[Place] = ()) -> None:
        """Only the whole world has EP and TP groups."""
        self.group, self._seen, self._ep_and_tp = group, seen, ep_and_tp

    # Not attributes: a cycle would stay in memory, as cases are planned without the garbage collector.
    @property
    def ep(self) -> "Trace":
        return Trace(self._ep_and_tp[0], self._seen) if self._ep_and_tp else self

    @property
    def tp(self) -> "Trace":
        return Trace(self._ep_and_tp[1], self._seen) if self._ep_and_tp else self

    def matmul(self, left: Traced, right: Traced) -> Traced:
        if _checked(left).format not in (FP16, BF16, FP32) or _checked(right).format is not left.format:
            found = f"{left.format.name} and {right.format.name}"
            raise TypeError(f"ops.matmul takes two values of one dtype, fp16, bf16 or fp32, not {found}")
        return self._product(left, right, left.format)

    def quant_matmul(
        self,
        left: Traced,
        right: Traced,
        out: Dtype,
        *,
        left_scale: Traced | None,
        right_scale: Traced,
        bias: Traced | None = None,
    ) -> Traced:
        return self._product(left, right, as_format(out), left_scale, right_scale, bias)

    def scale_product(self, first: Traced, second: Traced) -> Traced:
        if None in (_checked(first)._inputs, _checked(second)._inputs):
            raise TypeError("ops.scale_product takes two inputs, not computed values")
        return first._reshaped(np.broadcast_shapes(first.shape, second.shape), PACKED_SCALE)

    def weight_quant_matmul(
        self, left: Traced, right: Traced, scale: Traced, offset: Traced | None
    ) -> Traced:
        return self._product(left, right, _checked(left).format, scale, offset)

    def grouped_matmul(self, left: Traced, right: Traced, ends: Index) -> Traced:
        return self._product(left, _checked(right)._reshaped(right.shape[1:]), _checked(left).format)

    def grouped_quant_matmul(
        self, left: Traced, right: Traced, ends: Index, out: Dtype, *, left_scale: Traced, right_scale: Traced
    ) -> Traced:
        weight = _checked(right)._reshaped(right.shape[1:])
        return self._product(left, weight, as_format(out), left_scale, right_scale)

    def dynamic_quant_matmul(
        self,
        left: Traced,
        right: Traced,
        out: Dtype,
        *,
        codes: Format,
        smooth: Traced | None,
        right_scale: Traced,
        bias: Traced | None = None,
    ) -> Traced:
        if is_computed(_checked(left)):
            raise TypeError("ops.dynamic_quant_matmul quantises an input, not a computed value")
        return self._product(self._mixed(left.shape, codes), right, as_format(out), smooth, right_scale, bias)

    def in_column_blocks(
        self, blocks: int, product: Callable[..., Traced], *operands: Traced | None
    ) -> Traced:
        *rows, columns = (whole := _checked(product(*operands))).shape
        return whole._reshaped((blocks, *rows, columns // blocks))

    def dequantize(self, x: Traced, scale: Traced, out: Dtype) -> Traced:
        return self._mixed(_checked(x).shape, as_format(out))

    def fake_quantise(self, x: Traced, codes: Dtype) -> Traced:
        if _checked(x).format not in (FP16, BF16, FP32) or as_format(codes) not in CODE_FORMATS:
            names = ", ".join(each.name for each in CODE_FORMATS)
            raise TypeError(f"ops.fake_quantise takes fp16, bf16 or fp32 through one of {names}")
        self._seen.formats.add(as_format(codes))
        self._seen.is_lossy = True
        return self._mixed(x.shape, x.format)

    def from_mx(self, codes: Traced, scales: Traced) -> Traced:
        *lines, width = _checked(codes).shape
        expected = (*lines, 2 * -(-width // (2 * MX_BLOCK)))
        is_small_float = codes.format.is_float and codes.format.bits <= 8
        if (
            is_computed(codes)
            or not is_small_float
            or (_checked(scales).format, scales.shape) != (E8M0, expected)
        ):
            raise TypeError(f"ops.from_mx takes an fp8 or fp4 input, and {list(expected)} scales of fp8_e8m0")
        self._seen.mixes_columns = True
        return codes._reshaped(codes.shape, BF16)

    def add(self, x: Traced, addend: Traced | None) -> Traced:
        if addend is None:
            return _checked(x)
        shape = np.broadcast_shapes(_checked(x).shape, _checked(addend).shape)
        self._seen.elementwise.update(x._inputs or (), addend._inputs or ())
        if x._inputs is not None or x.shape[-1] != addend.shape[-1]:
            self._seen.mixes_columns = True
        return Traced(shape, x.format, self._seen, None)

    def cast(self, x: Traced, out: Dtype) -> Traced:
        number_format = _storable(as_format(out))
        if _checked(x)._inputs is None and number_format.bits == 8:
            self._seen.mixes_columns = self._seen.is_lossy = True
        return x._reshaped(x.shape, number_format)

    def quantise(self, x: Traced, out: Dtype) -> Traced:
        if not (number_format := as_format(out)).is_float or number_format.bits > 8:
            raise TypeError(f"ops.quantise gives a float of 8 bits or fewer, not {number_format.name}")
        self._seen.is_lossy = True
        return self._mixed(_checked(x).shape, number_format)

    def activation(self, x: Traced, name: str) -> Traced:
        if name not in ACTIVATIONS:
            raise ValueError(f"the activations are {', '.join(ACTIVATIONS)}. Write {name!r} with ops.apply")
        self._seen.is_lossy |= name != "relu"
        return self._mixed(_checked(x).shape, x.format)

    def apply(self, function: applying.Function, *values: object, out: applying.Out = None) -> Any:
        operands = [_checked(each) for each in values if isinstance(each, Traced | torch.Tensor)]
        if not callable(function) or not operands:
            raise TypeError("ops.apply takes a function, and then at least one value")
        try:
            returned = _try(function, values, _MOST_APPLIED_ELEMENTS)
        except (RuntimeError, NotImplementedError):  # the meta device has no values to look at
            returned = _try(function, values, _MOST_INSPECTED_ELEMENTS)
        results = applying.results_of(returned)
        formats = map(_storable, applying.formats_of(out, operands[0].format, len(results)))
        self._seen.applies = self._seen.is_lossy = True
        self._seen.elementwise.update(*(each._inputs or () for each in operands))
        made = [self._mixed(result.shape, to) for result, to in zip(results, formats, strict=True)]
        return applying.like_returned(returned, made)

    def segment_sum(self, x: Traced, segments: Index, count: int) -> Traced:
        return self._mixed((count, *_checked(x).shape[1:]), x.format)

    def all_reduce(self, x: Traced) -> Traced:
        if _checked(x)._inputs is None or not x.format.is_float:
            return x._reshaped(x.shape)
        return self._mixed(x.shape, x.format)

    def int8_all_reduce(self, x: Traced, term_scale: Traced, sum_scale: Traced) -> Traced:
        self._seen.formats.add(INT8)
        return self.all_reduce(x)

    def fp8_all_reduce(self, x: Traced, element: Format, out: Format) -> Traced:
        self._seen.formats.add(element)
        # A column's noise depends on the peak of its tile.
        self._seen.mixes_columns = self._seen.is_lossy = True
        return self.all_reduce(x)._reshaped(x.shape, out)

    def reduce_scatter(self, x: Traced) -> Traced:
        return self._with_rows(self.all_reduce(x), self._even_share(x))

    def all_gather(self, x: Traced) -> Traced:
        gathered = self._with_rows(x, _checked(x).shape[0] * self.group.size)
        gathered._is_gathered = bool(self._ep_and_tp)
        return gathered

    def all_to_all(self, x: Traced) -> Traced:
        return self._with_rows(x, self._even_share(x) * self.group.size)

    def all_to_all_v(self, x: Traced, send: Sequence[int], receive: Sequence[int]) -> Traced:
        if not len(send) == len(receive) == self.group.size or sum(send) != _checked(x).shape[0]:
            raise ValueError("ops.all_to_all_v takes one count for each rank, and must send every row")
        return self._with_rows(x, sum(receive))

    def take(self, x: Traced, rows: Index | ArrayLike) -> Traced:
        return self._with_rows(x, len(as_index(rows).host))

    def join(self, parts: Sequence[Traced]) -> Traced:
        if len({(_checked(part).shape[1:], part.format) for part in parts}) != 1:
            raise ValueError("ops.join takes values of one dtype that differ only in their number of rows")
        joined = self._with_rows(parts[0], sum(part.shape[0] for part in parts))
        copies = [part._inputs for part in parts if part._inputs is not None]
        joined._inputs = frozenset().union(*copies) if len(copies) == len(parts) else None
        self._seen.mixes_columns |= 0 < len(copies) < len(parts)
        return joined

    def given(self, values: Index | ArrayLike, dtype: Dtype = "int32") -> Traced:
        if (number_format := as_format(dtype)).is_float:
            raise TypeError("ops.given takes whole numbers, such as counts. Compute floats with ops.apply")
        return Traced(as_index(values).host.shape, _storable(number_format), self._seen, frozenset())

    def prefix(self, x: Traced, capacity: int) -> Traced:
        if _checked(x).shape[0] > capacity:
            raise ValueError(f"{x.shape[0]} rows do not fit in a capacity of {capacity}")
        return _partial(self._with_rows(x, x.shape[0]))

    def masked(self, x: Traced, defined: ArrayLike) -> Traced:
        if (mask := np.asarray(defined, bool)).shape != _checked(x).shape[:1]:
            raise ValueError(f"ops.masked takes one bool for each of the {x.shape[0]} rows")
        return _partial(self._with_rows(x, int(mask.sum())))

    def _product(self, left: Traced, right: Traced, out: Format, *others: Traced | None) -> Traced:
        *batch, rows, depth = _matrix(left)
        *right_batch, right_depth, columns = _matrix(right)
        if depth != right_depth:
            raise ValueError(f"a matmul cannot multiply {list(left.shape)} by {list(right.shape)}")
        shape, seen = (*np.broadcast_shapes(tuple(batch), tuple(right_batch)), rows, columns), self._seen
        seen.computed_elements += prod(shape)
        seen.multiplications += prod(shape) * depth
        if any(each and _checked(each)._inputs is None for each in (left, right, *others)):
            seen.mixes_columns = seen.is_lossy = seen.chains_products = True
        else:
            seen.meetings.append((left._inputs or frozenset(), right._inputs or frozenset()))
            seen.gathers_rows |= left._is_gathered
        return Traced(shape, out, seen, None)

    def _mixed(self, shape: Sequence[int], number_format: Format) -> Traced:
        self._seen.mixes_columns = True
        return Traced(shape, number_format, self._seen, None)

    def _with_rows(self, x: Traced, rows: int) -> Traced:
        self._seen.mixes_columns |= _checked(x)._inputs is None and len(x.shape) == 1
        return x._reshaped((rows, *x.shape[1:]))

    def _even_share(self, x: Traced) -> int:
        if _checked(x).shape[0] % self.group.size:
            raise ValueError(f"{x.shape[0]} rows do not divide by {self.group.size} ranks")
        return x.shape[0] // self.group.size


def is_computed(value: Traced) -> bool:
    return value._inputs is None


def _checked(value: object) -> Traced:
    if not isinstance(value, Traced):
        raise TypeError(f"a step takes an input or another step's result, not a {type(value).__name__}")
    if value._is_partial:
        raise TypeError("ops.prefix and ops.masked must be an output's last step")
    return value


def _partial(value: Traced) -> Traced:
    value._is_partial = True
    return value


def _matrix(value: Traced) -> Shape:
    if len(_checked(value).shape) < 2:
        raise ValueError(f"a matmul takes values with at least two axes, not {list(value.shape)}")
    return value.shape


def _storable(number_format: Format) -> Format:
    if number_format.code is not None or number_format is PACKED_SCALE:
        raise TypeError(f"torch has no dtype {number_format.name}, so a step cannot give it")
    return number_format


def _try(function: applying.Function, values: Sequence[object], most_real: int) -> object:
    largest = max((each.shape for each in values if isinstance(each, Traced)), key=prod)
    with stand_in(largest, torch.int8, most_real).device:
        return function(*(_ones(each) if isinstance(each, Traced) else each for each in values))


def _ones(value: Traced) -> torch.Tensor:
    """Indices are zeros, which every table has."""
    return (
        torch.zeros(value.shape, dtype=torch.int64)
        if applying.is_index(value.format)
        else torch.ones(value.shape, dtype=torch.float64)
    )
