"""A step written in plain torch: how its function is called, and how noise passes through it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mc2_harness.golden import noise
from mc2_harness.golden.noise import ACCUMULATOR_ROUNDOFF, Noise
from mc2_harness.golden.values import Value
from mc2_harness.tensors.formats import Dtype, Format, as_format

Function = Callable[..., Any]
Out = Dtype | Sequence[Dtype] | None

_DRAWS = 16
# Each draw moves an operand by between half of this many noise units and all of them. A move that large
# also finds the jumps of a function that rounds or selects. Random sizes keep two moves from cancelling.
_REACH = 4
# A prime, so that the moves do not repeat from row to row.
_PERIOD = 2**17 - 1
_RESULT_ROUNDINGS = 3
# Where results have both signs, one near zero may be the difference of two rounded numbers of the usual size.
_SHARE_OF_THE_MEDIAN = 0.25


def is_index(number_format: Format) -> bool:
    """Wide integers count and point. Narrow ones are quantised values, and functions get them as floats."""
    return not number_format.is_float and number_format.bits > 8


def results_of(returned: object) -> list[Tensor]:
    results: list[Any] = list(returned) if isinstance(returned, tuple | list) else [returned]
    if not results or not all(isinstance(each, Tensor) and each.ndim for each in results):
        raise TypeError("the function of ops.apply must return tensors that have at least one axis")
    return results


def formats_of(out: Out, default: Format, count: int) -> list[Format]:
    if not isinstance(out, tuple | list):
        return [as_format(out) if isinstance(out, str | torch.dtype | Format) else default] * count
    if len(out) != count:
        raise TypeError(f"`out` names {len(out)} dtypes, but the function returns {count} tensors")
    return list(map(as_format, out))


def like_returned(returned: object, values: Sequence[Any]) -> Any:
    return values[0] if isinstance(returned, Tensor) else tuple(values)


def within(result: Tensor, out: Format) -> Tensor:
    """Integers round to the nearest, and formats of 8 bits saturate."""
    if not result.is_floating_point() or (out.is_float and out.bits > 8):
        return result
    return (
        result.clamp(-out.largest, out.largest)
        if out.is_float
        else result.round().clamp(-out.largest - 1, out.largest)
    )


def spread_of(
    run: Callable[[list[Value]], list[Tensor]], operands: Sequence[Value], results: Sequence[Tensor]
) -> list[Tensor]:
    """The variance that the operands' noise gives each result, from runs on operands moved by that noise."""
    units = [noise.passed_on(each).sqrt() if each.layers else None for each in operands]
    furthest = [torch.zeros_like(result) for result in results]
    stream = np.random.Generator(np.random.SFC64(0))
    for draw in range(_DRAWS + 1):
        # The last draw is the opposite of the one before it, so that every tie is broken both ways.
        if draw < _DRAWS:
            moves = [unit if unit is None else _moves(stream, unit) * unit for unit in units]
        way = 1 if draw < _DRAWS else -1
        moved = [
            replace(each, layers=(), data=each.data if move is None else each.data.add(move, alpha=way))
            for each, move in zip(operands, moves, strict=True)
        ]
        for largest, result, other in zip(furthest, results, run(moved), strict=True):
            torch.maximum(largest, (other - result).abs_(), out=largest)
    return [each.div_(_REACH).square_().nan_to_num_(torch.inf, torch.inf) for each in furthest]


def typical_share(operands: Sequence[Value]) -> float:
    """How much of its operands' variance a plain implementation has."""
    layers = [Noise(*each.layers) for each in operands if each.layers and each.data.numel()]
    return max((float((each.typical / each.variance).nan_to_num_(0, 1).mean()) for each in layers), default=0)


def applied(function: Function, arguments: Sequence[object], out: Out, with_noise: bool) -> Any:
    """The truth of `ops.apply`."""
    operands = [each for each in arguments if isinstance(each, Value)]

    def call(values: Sequence[Value]) -> object:
        tensors = map(_as_argument, values)
        return function(*(next(tensors) if isinstance(each, Value) else each for each in arguments))

    def exact(returned: object) -> list[Tensor]:
        return [within(each.double(), to) for each, to in zip(results_of(returned), formats, strict=True)]

    returned = call(operands)
    formats = formats_of(out, operands[0].format, len(results_of(returned)))
    results = exact(returned)
    values = [
        Value(each, to, lossy=True, shares_noise=True) for each, to in zip(results, formats, strict=True)
    ]
    if with_noise:
        # What fp32 loses in a sum over the widest operand's rows.
        evaluation = ACCUMULATOR_ROUNDOFF * max(max(each.shape[-1] for each in operands) ** 0.5 / 2, 1)
        noisy = [
            _as_evaluated(each, evaluation, formats[0] if index else None)
            for index, each in enumerate(operands)
        ]
        spreads = spread_of(lambda moved: exact(call(moved)), noisy, results)
        share = typical_share(noisy)
        values = [_with_noise(*each, share, evaluation) for each in zip(values, spreads, strict=True)]
    return like_returned(returned, values)


def _as_argument(value: Value) -> Tensor:
    """A copy, since the function may work in place."""
    if is_index(value.format):
        return (value.data if value.is_copy else value.data.nan_to_num(0, 0, 0).round()).to(
            torch.int64, copy=True
        )
    return value.data.to(torch.float64, copy=True)


def _moves(stream: np.random.Generator, like: Tensor) -> Tensor:
    """In noise units. A run of stored moves costs far less than new ones."""
    start, count = int(stream.integers(_PERIOD)), like.numel()
    run = _stored_moves()[start : start + _PERIOD]
    return (run if count <= _PERIOD else run.repeat(-(-count // _PERIOD)))[:count].view(like.shape)


@cache
def _stored_moves() -> Tensor:
    uniform = np.random.default_rng(0).uniform(-1, 1, 2 * _PERIOD)
    return torch.from_numpy((uniform + np.sign(uniform)) * (_REACH / 2))


def _as_evaluated(operand: Value, evaluation: float, rounded_to: Format | None) -> Value:
    """A later 16-bit input, such as a norm's gamma, meets a value that a kernel may have rounded already."""
    if not operand.format.is_float:
        return operand
    is_input, lifted = operand.is_copy, noise.lifted(operand)
    squares = lifted.data.square()
    # Zeros move too, since they may be tied.
    usual = squares.nan_to_num(0, 0).mean(-1, keepdim=True)
    variance = squares.where(squares != 0, usual) * evaluation**2
    if is_input and rounded_to and rounded_to.bits == operand.format.bits == 16:
        variance += squares * rounded_to.unit_roundoff**2 / 3
    return noise.widened(lifted, variance)


def _with_noise(result: Value, spread: Tensor, typical: float, evaluation: float) -> Value:
    magnitude, out = result.data.abs().nan_to_num_(0, 0), result.format
    own = torch.zeros_like(magnitude)
    if is_index(out):  # where noise can change an index at all, its distance from the right one means nothing
        spread = spread.masked_fill(spread > 0, torch.inf)
    if magnitude.numel() and not is_index(out):
        own += noise.rounding_variance(magnitude, out) * (_RESULT_ROUNDINGS if out.bits > 8 else 1)
        usual = magnitude.median(-1, keepdim=True).values * bool((result.data < 0).any())
        own += (usual * _SHARE_OF_THE_MEDIAN * out.unit_roundoff) ** 2 / 3
        own += magnitude.square().mean(-1, keepdim=True) * (2 * evaluation) ** 2
    # The bound on a rounding holds for the least lucky value. On average it is half as large.
    layers = Noise(
        spread + own, spread * typical + own / 2, result.data.clamp(min=0), result.data.clamp(max=0)
    )
    return replace(result, layers=layers)
