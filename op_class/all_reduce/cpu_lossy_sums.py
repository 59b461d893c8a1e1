"""All-reduce with 8-bit traffic: quantise, exchange, sum one's own share, quantise again, gather."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import pad

from mc2_harness.devices.cpu_kernels import tiling
from mc2_harness.tensors.formats import INT8, Format

_FP8_RUN = 128


class Wire(Protocol):
    """What travels for each row. All three steps keep the number of rows."""

    def send(self, term: Tensor) -> Tensor: ...

    def add(self, received: Tensor) -> Tensor:
        """The sum over the first axis, ready to travel again."""

    def read(self, total: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Int8Wire:
    """Per-column scales, chosen by the caller: one for the terms and one for their sum."""

    term_scale: Tensor
    sum_scale: Tensor

    def send(self, term: Tensor) -> Tensor:
        return _to_int8(term.float() / self.term_scale.float())

    def add(self, received: Tensor) -> Tensor:
        return _to_int8(received.float().sum(0) * (self.term_scale.float() / self.sum_scale.float()))

    def read(self, total: Tensor) -> Tensor:
        return total * self.sum_scale.float()


@dataclass(frozen=True)
class Fp8Wire:
    """Each run of 128 columns is stretched over the format's range. Its factor's 4 bytes follow its codes."""

    element: Format
    n: int

    def send(self, term: Tensor) -> Tensor:
        runs = pad(term, (0, -self.n % _FP8_RUN)).unflatten(-1, (-1, _FP8_RUN))
        peaks = runs.abs().amax(-1, keepdim=True)
        factors = (self.element.largest / peaks).clamp_(max=torch.finfo().max).masked_fill_(peaks == 0, 1)
        codes = self.element.encode(self.element.round(runs * factors))
        return torch.cat((codes.view(torch.uint8), factors.view(torch.uint8)), -1)

    def add(self, received: Tensor) -> Tensor:
        return self.send(self.read(received).sum(0))

    def read(self, total: Tensor) -> Tensor:
        factors = total[..., _FP8_RUN:].contiguous().view(torch.float32)
        return (self.element.decode(total[..., :_FP8_RUN]) / factors).flatten(-2)[..., : self.n]


def lossy_all_reduce_rows(term: tiling.Term, y: Tensor, tiles: int, group: ProcessGroup, wire: Wire) -> None:
    def start(rows: slice) -> tiling.Transfer:
        own = term(rows)
        shares = pad(own, (0, 0, 0, -len(own) % group.size())).unflatten(0, (group.size(), -1))
        return tiling.start_exchange(wire.send(shares), group)

    def finish(rows: slice, received: Tensor) -> None:
        shares = tiling.start_gather(wire.add(received), group).wait()
        y[rows] = wire.read(shares.flatten(0, 1)[: rows.stop - rows.start])

    tiling.overlap(tiling.split(len(y) if y.numel() else 0, tiles), start, finish)


def _to_int8(values: Tensor) -> Tensor:
    """The vector unit reaches int8 only through fp16."""
    return INT8.round(values.half().float().round_())
