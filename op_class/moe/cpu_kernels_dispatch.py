"""MoeDistributeDispatchV2. Its opaque outputs have the layout of a 910C."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mc2_harness.devices.cpu_kernels import checks, tiling
from mc2_harness.devices.cpu_kernels.checks import FP8, HALF
from mc2_harness.tensors.formats import E1M2, E2M1, E8M0, FP32, HIF8, INT8, INT32, MX_BLOCK, Format, mx_scales
from op_class.moe.cpu_kernels_shared import Domain, active_pairs

_FP4 = (E2M1, E1M2)
_OUTPUTS_OF_MODE = {1: (INT8, HIF8), 2: (INT8, *FP8), 3: FP8, 4: (*FP8, *_FP4)}
_GROUP = 128
_ASSIST_WORDS_PER_ROW = 128


def npu_moe_distribute_dispatch_v2(
    x: Tensor,
    expert_ids: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    scales: Tensor | None = None,
    x_active_mask: Tensor | None = None,
    expert_scales: Tensor | None = None,
    elastic_info: Tensor | None = None,
    performance_info: Tensor | None = None,
    group_tp: str = "",
    tp_world_size: int = 0,
    tp_rank_id: int = 0,
    expert_shard_type: int = 0,
    shared_expert_num: int = 1,
    shared_expert_rank_num: int = 0,
    quant_mode: int = 0,
    global_bs: int = 0,
    expert_token_nums_type: int = 1,
    comm_alg: str = "",
    zero_expert_num: int = 0,
    copy_expert_num: int = 0,
    const_expert_num: int = 0,
    y_dtype: int | None = None,
    x_dtype: int | None = None,
    scales_dtype: int | None = None,
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]]:
    """Rows past those that arrive are not written. Under hierarchy, an expert's rows are ordered by token."""
    checks.dimensions("x", x, 2)
    checks.one_of("comm_alg", comm_alg, "", "fullmesh", "fullmesh_v1", "fullmesh_v2", "hierarchy")
    checks.one_of("expert_token_nums_type", expert_token_nums_type, 0, 1)
    domain = Domain.checked(
        expert_ids,
        x_active_mask,
        x.shape[1],
        (group_ep, ep_world_size, ep_rank_id, moe_expert_num),
        (shared_expert_num, shared_expert_rank_num),
        global_bs,
        zero_expert_num + copy_expert_num + const_expert_num,
        (elastic_info, expert_shard_type, tp_world_size - 1),
    )
    checks.require(x.shape[0] == expert_ids.shape[0], "x and expert_ids must have the same number of rows")
    if expert_scales is not None or comm_alg == "hierarchy":
        expert_scales = checks.given("expert_scales", expert_scales, "with hierarchy")
        checks.typed("expert_scales", expert_scales, (FP32,))
        checks.shaped("expert_scales", expert_scales, expert_ids.shape)
    packer = _Packer(x, scales, quant_mode, (x_dtype, y_dtype, scales_dtype), domain.shared + moe_expert_num)
    room, local = domain.capacity, domain.local_experts
    expand_x, dynamic_scales = packer.outputs(room)
    assist = expert_ids.new_empty(torch.sym_max(expert_ids.numel(), room * _ASSIST_WORDS_PER_ROW))
    token_nums, recv_counts = (
        x.new_empty(local, dtype=torch.int64),
        expert_ids.new_empty(local * ep_world_size),
    )
    expand_scales = x.new_empty(0 if expert_scales is None else room, dtype=torch.float32)
    yield (
        expand_x,
        dynamic_scales,
        assist,
        token_nums,
        recv_counts,
        expert_ids.new_empty(tp_world_size),
        expand_scales,
    )

    token, slot, target, local_expert, scale_row = _pairs(expert_ids, x_active_mask, domain).unbind(1)
    labels = torch.stack([torch.full_like(token, ep_rank_id), token, slot, local_expert], 1)
    weights = torch.zeros(expert_ids.shape) if expert_scales is None else expert_scales
    rows, row_scales = packer.packed(token, scale_row)
    columns = [labels, weights[token, slot.clamp(max=domain.top_k - 1)], rows]
    labels, weights, rows, *arrived_scales = domain.exchange(
        target, columns + ([] if row_scales is None else [row_scales])
    )

    source, token, _, local_expert = labels.unbind(1)
    batch = domain.largest_batch
    within = token * ep_world_size + source if comm_alg == "hierarchy" else source * batch + token
    order, count = (local_expert * batch * ep_world_size + within).argsort(), len(labels)
    tiling.movable(expand_x)[:count] = tiling.movable(rows)[order]
    if arrived_scales:
        dynamic_scales[:count] = arrived_scales[0][order]
    if expert_scales is not None:
        expand_scales[:count] = weights[order]
    assist[: 3 * count] = labels[order, :3].flatten()
    by_source = (local_expert * ep_world_size + source).bincount(minlength=len(recv_counts))
    recv_counts.copy_(by_source.cumsum(0))
    by_expert = by_source.view(local, ep_world_size).sum(1)
    token_nums.copy_(by_expert if expert_token_nums_type else by_expert.cumsum(0))


def _pairs(ids: Tensor, mask: Tensor | None, domain: Domain) -> Tensor:
    """For each row that leaves: token, k, target rank, local expert, and row of the smoothing scales."""
    active = active_pairs(ids, mask)
    token, slot = (active & (ids < domain.experts)).nonzero().unbind(1)
    expert, per_rank = ids[token, slot].long(), domain.experts_per_rank
    routed = [
        token,
        slot,
        domain.shared_ranks + expert // per_rank,
        expert % per_rank,
        domain.shared + expert,
    ]
    pairs, live = [torch.stack(routed, 1)], active.any(1).nonzero()
    for number in range(domain.shared):
        copies = domain.shared_ranks // domain.shared
        rest = torch.tensor(
            [domain.top_k + number, number * copies + domain.group.rank() % copies, 0, number]
        )
        pairs.append(torch.cat([live, rest.expand(len(live), 4)], 1))
    return torch.cat(pairs)


class _Packer:
    """Brings tokens into the form in which they travel."""

    def __init__(
        self, x: Tensor, scales: Tensor | None, mode: int, codes: tuple[int | None, ...], experts: int
    ) -> None:
        checks.one_of("quant_mode", mode, 0, *_OUTPUTS_OF_MODE)
        self._x, self._scales, self._mode = x, scales, mode
        (x_dtype, y_dtype, scales_dtype), (tokens, hidden) = codes, x.shape
        self._out: Format = checks.typed("x", x, HALF if mode else (*HALF, INT32, *FP8, HIF8, *_FP4), x_dtype)
        if not mode and self._out not in HALF:
            scales = checks.given("scales", scales, "with a quantised x")
            checks.typed("scales", scales, (FP32, E8M0), scales_dtype)
            checks.dimensions("scales", scales, 1 if self._out is INT32 else 2)
            checks.require(scales.shape[0] == tokens, "scales must have a row for each token")
            return
        if mode in (0, 4):
            checks.absent(f"in quant_mode {mode}", scales=scales)
        if mode:
            self._out = checks.named_format("y_dtype", y_dtype or torch.int8, _OUTPUTS_OF_MODE[mode])
            checks.require(self._out.bits == 8 or hidden % 2 == 0, "fp4 needs an even H")
        if mode == 1 or scales is not None:
            scales = checks.given("scales", scales, "in quant_mode 1")
            checks.typed("scales", scales, (FP32,))
            static = [(1,)] if self._out is HIF8 else [(1,), (hidden,), (experts, hidden)]
            checks.shaped("scales", scales, *(static if mode == 1 else [(experts, hidden)]))

    def outputs(self, rows: int) -> tuple[Tensor, Tensor]:
        x, hidden = self._x, self._x.shape[1]
        if not self._mode:
            like = x.new_empty(0, dtype=torch.float32) if self._scales is None else self._scales
            return x.new_empty(rows, hidden), like.new_empty(rows, *like.shape[1:])
        widths = {3: [tiling.ceil_div(hidden, _GROUP)], 4: [2 * tiling.ceil_div(hidden, 2 * MX_BLOCK)]}
        return (
            x.new_empty(rows, hidden * self._out.bits // 8, dtype=self._out.stored),
            x.new_empty(
                rows, *widths.get(self._mode, ()), dtype=torch.uint8 if self._mode == 4 else torch.float32
            ),
        )

    def packed(self, tokens: Tensor, scale_rows: Tensor) -> tuple[Tensor, Tensor | None]:
        rows, scales = tiling.movable(self._x)[tokens].view(self._x.dtype), self._scales
        if not self._mode:
            return rows, None if scales is None else scales[tokens]
        values, hidden = rows.float(), rows.shape[1]
        if scales is not None:
            values *= scales[scale_rows] if scales.dim() == 2 else scales
        if self._mode == 1:
            return self._codes(values), None
        if self._mode == 4:
            powers = mx_scales(values, self._out)
            return self._codes(
                values / powers.float().repeat_interleave(MX_BLOCK, 1)[:, :hidden]
            ), E8M0.encode(powers)
        groups = values.split(_GROUP if self._mode == 3 else hidden, 1)
        factors = [self._out.largest / group.abs().amax(1, keepdim=True) for group in groups]
        stretched = torch.cat([group * factor for group, factor in zip(groups, factors, strict=True)], 1)
        inverses = 1 / torch.cat(factors, 1)
        return self._codes(stretched.nan_to_num_(0)), inverses if self._mode == 3 else inverses[:, 0]

    def _codes(self, values: Tensor) -> Tensor:
        return self._out.encode(self._out.round(values.round() if self._out is INT8 else values))
