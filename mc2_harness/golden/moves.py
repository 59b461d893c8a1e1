"""Tries the function of a `map` on stand-in tensors. It may only move elements, as their noise does."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Rearrange = Callable[[Tensor], Tensor]

_MOVES = """
    __getitem__ broadcast_to cat chunk clone concat concatenate contiguous expand flatten flip index_select
    movedim narrow new_zeros pad permute repeat repeat_interleave reshape roll select split squeeze stack
    swapaxes t T mT tensor_split tile transpose unbind unflatten unsqueeze view zeros_like
"""
_QUESTIONS = "__len__ device dim ndim numel shape size"
_ALLOWED = frozenset((_MOVES + _QUESTIONS).split())
# A copy of more elements than this would cost real time and memory.
_MOST_REAL_ELEMENTS = 1 << 26
_TRIAL_WIDTH = 7
_STAND_IN = torch.int8


class _OnlyMoves(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        fills = name == "pad" and (kwargs.get("value") or any(args[3:]))
        tensors = [each for each in args if isinstance(each, Tensor)]
        is_about_indices = bool(tensors) and all(each.dtype is torch.int64 for each in tensors)
        if (name not in _ALLOWED and not is_about_indices) or fills:
            # torch would hide a TypeError that comes from an operator such as *.
            raise ValueError(
                f"map may only move elements, but this one uses `{name}`. Compute with ops.apply"
            )
        return func(*args, **kwargs)


def stand_in(shape: Sequence[int], dtype: torch.dtype, most_real: int = _MOST_REAL_ELEMENTS) -> Tensor:
    """Ones that take no memory. The meta device is kept for large ones, since it takes seconds to load."""
    return torch.ones((), dtype=dtype, device="meta" if prod(shape) > most_real else "cpu").expand(*shape)


def moved_shape(rearrange: Rearrange, shape: Sequence[int]) -> tuple[int, ...]:
    tensor = stand_in(shape, _STAND_IN)
    with _OnlyMoves():
        result = rearrange(tensor)
    if not isinstance(result, Tensor) or result.dtype is not _STAND_IN:
        raise TypeError("the function of a map must return one tensor, made of the elements that it is given")
    return tuple(result.shape)


def keeps_columns(rearrange: Rearrange, shape: Sequence[int], moved: Sequence[int]) -> bool:
    """Whether every element stays in its column, however many columns there are."""
    if moved[-1] != shape[-1] or prod(shape[:-1]) > _MOST_REAL_ELEMENTS:
        return False
    columns = torch.arange(_TRIAL_WIDTH, dtype=_STAND_IN)
    try:
        result = rearrange(columns.expand(*shape[:-1], -1).contiguous())
    except (RuntimeError, IndexError, ValueError):  # it depends on the real number of columns
        return False
    return result.shape == (*moved[:-1], _TRIAL_WIDTH) and bool((result == columns).all())
