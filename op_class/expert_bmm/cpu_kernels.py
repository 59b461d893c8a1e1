"""Batched matmuls beside collectives over EP and TP."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from mc2_harness.devices.cpu_kernels import checks, tiling
from mc2_harness.devices.cpu_kernels.checks import MAX_AXIS, documented, documented_range, one_of
from mc2_harness.devices.cpu_kernels.products import expert_product

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda values: values,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "relu": functional.relu,
    "fastgelu": lambda values: values * torch.sigmoid(1.702 * values),
}


def npu_alltoall_allgather_bmm(
    x: Tensor,
    weight: Tensor,
    group_ep: str,
    group_ep_worldsize: int,
    group_tp: str,
    group_tp_worldsize: int,
    *,
    bias: Tensor | None = None,
    shard_type: int = 0,
    act_type: str = "None",
    need_allgather_out: bool = False,
    need_activation_feature: bool = False,
) -> Iterator[tuple[Tensor, Tensor | None, Tensor | None]]:
    """Sends each expert its tokens over EP, joins the TP shards, multiplies, adds the bias and activates.

    Also returns the gathered tokens and the values before the activation.
    """
    ep, tp = group_ep_worldsize, group_tp_worldsize
    ep_group, tp_group = checks.communicator(group_ep, ep), checks.communicator(group_tp, tp)
    documented(group_ep != group_tp, "the EP and TP groups must differ")
    one_of("shard_type", shard_type, 0, 1)
    one_of("act_type", act_type.lower(), *_ACTIVATIONS)
    documented(act_type.lower() != "none" or not need_activation_feature, "the feature needs an activation")
    checks.dimensions("x", x, 3)
    checks.dimensions("weight", weight, 3)
    experts, n = checks.divides("E", x.shape[0], ep), weight.shape[2]
    checks.require(experts > 0, "x has no experts")
    tokens, hidden = (ep * tp * x.shape[1], x.shape[2]) if shard_type else (ep * x.shape[1], tp * x.shape[2])
    checks.shaped("weight", weight, (experts, hidden, n))
    if bias is not None:
        checks.shaped("bias", bias, (experts, n), (experts, 1, n))
    documented_range("E", x.shape[0], 2, 512)
    documented_range("E/ep", experts, 1, 32)
    documented_range("H", hidden, 1, MAX_AXIS)
    documented_range("M/tp", n, 1, MAX_AXIS)
    gathered, y = x.new_empty(experts, tokens, hidden), x.new_empty(experts, tokens, n)

    def feature_of(expert: int) -> tiling.Term:
        return expert_product(
            gathered[expert], weight[expert], None if bias is None else bias[expert].flatten()
        ).rows

    feature_of(0)  # checks the dtypes
    features = torch.empty_like(y) if need_activation_feature else None
    yield y, gathered if need_allgather_out else None, features

    def finish(local: slice, received: Tensor) -> None:
        shards = tiling.start_gather(received, tp_group).wait()  # (tp, ep, expert, token, hidden)
        joined = shards.permute((2, 1, 0, 3, 4) if shard_type else (2, 1, 3, 0, 4))
        gathered[local].view(joined.shape).copy_(joined)
        for expert in range(local.start, local.stop):
            for rows in tiling.split(tokens, tiling.tile_count(tokens, hidden, n)):
                feature = feature_of(expert)(rows)
                y[expert, rows] = _ACTIVATIONS[act_type.lower()](feature)
                if features is not None:
                    features[expert, rows] = feature

    blocks = x.unflatten(0, (ep, experts))
    tiles = tiling.split(experts, tiling.tile_count(experts * tokens, hidden, n))
    tiling.overlap(tiles, lambda local: tiling.start_exchange(blocks[:, local], ep_group), finish)


def npu_bmm_reducescatter_alltoall(
    x: Tensor,
    weight: Tensor,
    group_ep: str,
    group_ep_worldsize: int,
    group_tp: str,
    group_tp_worldsize: int,
    *,
    bias: Tensor | None = None,
    shard_type: int = 0,
) -> Iterator[Tensor]:
    """Multiplies, sums over TP and keeps a shard, adds the bias, and sends each token home over EP."""
    ep, tp = group_ep_worldsize, group_tp_worldsize
    ep_group, tp_group = checks.communicator(group_ep, ep), checks.communicator(group_tp, tp)
    documented(group_ep != group_tp, "the EP and TP groups must differ")
    one_of("shard_type", shard_type, 0, 1)
    checks.dimensions("x", x, 3)
    checks.dimensions("weight", weight, 3)
    (experts, rows, k), hidden = x.shape, weight.shape[2]
    checks.require(experts > 0, "x has no experts")
    checks.shaped("weight", weight, (experts, k, hidden))
    tokens = checks.divides("ep*C", rows, ep * tp if shard_type else ep)
    n = hidden if shard_type else checks.divides("H", hidden, tp)
    expert_product(x[0], weight[0], None if bias is None else bias.new_empty(hidden))  # checks the dtypes
    if bias is not None:
        checks.shaped("bias", bias, (experts, n), (experts, 1, n))
    documented_range("E", experts * ep, 2, 512)
    documented_range("E/ep", experts, 1, 32)
    documented_range("H", hidden, 1, MAX_AXIS)
    documented_range("M/tp", k, 1, MAX_AXIS)
    documented(rows > 0, "C cannot be 0")
    y = x.new_empty(ep * experts, tokens, n)
    yield y

    def start(local: slice) -> tiling.Transfer:
        shards = x.new_empty(tp, ep, local.stop - local.start, tokens, n)
        for place, expert in enumerate(range(local.start, local.stop)):
            term = expert_product(x[expert], weight[expert], None).rows(slice(None))
            if shard_type:
                shards[:, :, place] = term.view(ep, tp, tokens, n).transpose(0, 1)
            else:
                shards[:, :, place] = term.view(ep, tokens, tp, n).permute(2, 0, 1, 3)
        return tiling.start_exchange(shards, tp_group)

    def finish(local: slice, shards: Tensor) -> None:
        total = shards.float().sum(0)
        if bias is not None:
            total += bias.view(experts, 1, n)[local]
        y.view(ep, experts, tokens, n)[:, local] = tiling.start_exchange(total.to(y.dtype), ep_group).wait()

    tiling.overlap(tiling.split(experts, tiling.tile_count(experts * rows, k, hidden)), start, finish)
