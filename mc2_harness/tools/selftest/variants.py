"""Correct kernels that differ from the device's own in order, tiling and rounding points."""

from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

from mc2_harness.golden.cascade import Cascade
from mc2_harness.golden.values import Value
from mc2_harness.tensors.alterations import altered
from mc2_harness.tensors.specs import Role
from mc2_harness.tools.selftest.injector import FaultInjector, Returned, Wrapper
from mc2_harness.verdict.uploads import Upload

Summation = Callable[[Sequence[Tensor], int], Tensor]
_K_TILE = 48


def _backwards(terms: Sequence[Tensor], _: int) -> Tensor:
    return reduce(torch.add, reversed(terms))


def _own_first(terms: Sequence[Tensor], rank: int) -> Tensor:
    return reduce(torch.add, [*terms[rank:], *terms[:rank]])


def _tree(terms: Sequence[Tensor], rank: int) -> Tensor:
    half = len(terms) // 2
    return _tree(terms[:half], rank) + _tree(terms[half:], rank) if half else terms[0]


def _in_fp32(terms: Sequence[Tensor], _: int) -> Tensor:
    return reduce(torch.add, (term.float() for term in terms)).to(terms[0].dtype)


class _Reordered(Cascade):
    """Sums K in tiles from its end, and the ranks in the given way."""

    def __init__(self, injector: FaultInjector, summation: Summation) -> None:
        super().__init__(injector.group, injector.device)
        self._summation = summation

    def matmul(self, left: Value, right: Value) -> Value:
        tiles = zip(left.data.float().split(_K_TILE, -1), right.data.float().split(_K_TILE, -2), strict=True)
        partial_sums = [self._device.matmul(rows, columns) for rows, columns in tiles]
        return Value(_backwards(partial_sums, 0).to(left.format.stored), left.format)

    def all_reduce(self, x: Value) -> Value:
        terms = self.all_gather(x.map(lambda tensor: tensor[None]))
        return terms.map(lambda tensor: self._summation(tensor.unbind(), self.group.rank))

    def reduce_scatter(self, x: Value) -> Value:
        rows = len(x.data) // self.group.size
        return self.all_reduce(x).map(lambda tensor: tensor.narrow(0, self.group.rank * rows, rows))


def _reordered(summation: Summation) -> Callable[[FaultInjector, Upload], Returned]:
    def kernel(injector: FaultInjector, upload: Upload) -> Returned:
        outputs = injector.operator.golden(upload.values(), _Reordered(injector, summation))
        return {name: value.data for name, value in outputs.items()}

    return kernel


def _rounded_once(injector: FaultInjector, upload: Upload) -> Returned:
    return {
        name: value.format.encode(value.data.to(value.format.host).contiguous()).to(
            injector.device.torch_device
        )
        for name, value in injector.truth(upload.host, with_noise=False).items()
    }


def _k_reversed(injector: FaultInjector, upload: Upload) -> Returned:
    flipped = altered(injector.specs, upload.host, [Role.LEFT], lambda values, _: values.flip(-1))
    flipped = altered(injector.specs, flipped, [Role.RIGHT], lambda values, _: values.flip(-2))
    return injector.real(upload) | {injector.main: injector.real_on(flipped)[injector.main]}


def _k_is_local_and_unblocked(injector: FaultInjector) -> bool:
    inner = {
        spec.shape[-1 if spec.role is Role.LEFT else -2] for spec in injector.with_role(Role.LEFT, Role.RIGHT)
    }
    return len(inner) == 1 and not any(spec.block for spec in injector.specs.values())


VARIANTS = [
    Wrapper("is the device's own", None, FaultInjector.real, lambda _: True),
    Wrapper("rounds the exact result once", None, _rounded_once, lambda _: True),
    Wrapper("walks K backwards", None, _k_reversed, _k_is_local_and_unblocked),
    Wrapper("sums the ranks backwards", None, _reordered(_backwards), lambda _: True),
    Wrapper("starts each sum at its own rank", None, _reordered(_own_first), lambda _: True),
    Wrapper("sums the ranks as a tree", None, _reordered(_tree), lambda _: True),
    Wrapper("sums the ranks in fp32", None, _reordered(_in_fp32), lambda _: True),
]
