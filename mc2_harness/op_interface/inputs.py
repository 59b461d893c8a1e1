"""Declares an operator's inputs. Each function is one role, which says how its values are drawn."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import Unpack

from mc2_harness.tensors.formats import Dtype, as_format
from mc2_harness.tensors.specs import Role, TensorSpec


class _Options(TypedDict, total=False):
    range: tuple[float, float]
    transposed: bool
    shared: bool
    in_place: bool


def left(name: str, shape: Sequence[int], dtype: Dtype, **options: Unpack[_Options]) -> TensorSpec:
    """The left operand of a matmul, [..., M, K]."""
    return _spec(name, Role.LEFT, shape, dtype, options)


def right(name: str, shape: Sequence[int], dtype: Dtype, **options: Unpack[_Options]) -> TensorSpec:
    """The right operand of a matmul, [..., K, N]: a weight."""
    return _spec(name, Role.RIGHT, shape, dtype, options)


def addend(name: str, shape: Sequence[int], dtype: Dtype, **options: Unpack[_Options]) -> TensorSpec:
    """Something that is added, such as a bias or a residual."""
    return _spec(name, Role.ADDEND, shape, dtype, options)


def factor(name: str, shape: Sequence[int], dtype: Dtype, **options: Unpack[_Options]) -> TensorSpec:
    """Something that multiplies, such as a scale or a norm's gamma."""
    return _spec(name, Role.SCALE, shape, dtype, {"range": (0.5, 1.5), **options})


def data(name: str, shape: Sequence[int], dtype: Dtype, **options: Unpack[_Options]) -> TensorSpec:
    """Values that are moved, summed or transformed, but are no operand of a matmul."""
    return _spec(name, Role.DATA, shape, dtype, options)


def given(name: str, values: ArrayLike, dtype: Dtype = "int32") -> TensorSpec:
    """An input whose values the operator chooses, such as indices, counts or a mask."""
    array = np.asarray(values)
    return TensorSpec(name, Role.INDEX, array.shape, as_format(dtype), values=array.ravel().tolist())


def _spec(name: str, role: Role, shape: Sequence[int], dtype: Dtype, options: _Options) -> TensorSpec:
    if not isinstance(shape, Sequence) or not shape:
        raise TypeError(f"the shape of {name} is {shape!r}, expected a tuple of sizes such as (n,)")
    if unknown := options.keys() - _Options.__annotations__:
        raise TypeError(f"{name} takes range, transposed, shared and in_place, not {', '.join(unknown)}")
    number_format = as_format(dtype)
    # (-1, 1) holds no integer but 0.
    largest = 1 if number_format.is_float else min(number_format.largest, 127)
    spec = TensorSpec(name, role, tuple(map(operator.index, shape)), number_format, (-largest, largest))
    return replace(spec, weight=role not in (Role.LEFT, Role.DATA), **options)
