"""MoeDistributeCombineV2, and the version with a residual and an RMSNorm."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mc2_harness.devices.cpu_kernels import checks
from mc2_harness.devices.cpu_kernels.checks import HALF
from mc2_harness.tensors.formats import BF16, E4M3, E5M2, FP32, INT32, MX_BLOCK, mx_scales
from op_class.moe.cpu_kernels_shared import Domain, active_pairs

_MX_ELEMENTS = {3: E5M2, 4: E4M3}
_COLUMNS_PER_SCALE = 8
_RANKS_PER_SERVER = 8
_FOREIGN = "the counts or the assist tensor are not from the cpu's dispatch: --kernels must give both kernels"


def npu_moe_distribute_combine_v2(
    expand_x: Tensor,
    expert_ids: Tensor,
    assist_info_for_combine: Tensor,
    ep_send_counts: Tensor,
    expert_scales: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    tp_send_counts: Tensor | None = None,
    x_active_mask: Tensor | None = None,
    expand_scales: Tensor | None = None,
    shared_expert_x: Tensor | None = None,
    elastic_info: Tensor | None = None,
    ori_x: Tensor | None = None,
    const_expert_alpha_1: Tensor | None = None,
    const_expert_alpha_2: Tensor | None = None,
    const_expert_v: Tensor | None = None,
    performance_info: Tensor | None = None,
    group_tp: str = "",
    tp_world_size: int = 0,
    tp_rank_id: int = 0,
    expert_shard_type: int = 0,
    shared_expert_num: int = 1,
    shared_expert_rank_num: int = 0,
    global_bs: int = 0,
    comm_quant_mode: int = 0,
    comm_alg: str = "",
    zero_expert_num: int = 0,
    copy_expert_num: int = 0,
    const_expert_num: int = 0,
) -> Iterator[Tensor]:
    """The rows of inactive tokens are not written."""
    checks.dimensions("expand_x", expand_x, 2)
    special = zero_expert_num, copy_expert_num, const_expert_num
    domain = Domain.checked(
        expert_ids,
        x_active_mask,
        expand_x.shape[1],
        (group_ep, ep_world_size, ep_rank_id, moe_expert_num),
        (shared_expert_num, shared_expert_rank_num),
        global_bs,
        sum(special),
        (elastic_info, expert_shard_type, tp_world_size - 1),
    )
    combine = _Combine(
        domain,
        _Results(expand_x, assist_info_for_combine, ep_send_counts, expand_scales, comm_alg, comm_quant_mode),
        _Tokens(expert_ids, expert_scales, x_active_mask, shared_expert_x),
        _Special(special, ori_x, (const_expert_alpha_1, const_expert_alpha_2, const_expert_v)),
    )
    y = expand_x.new_empty(expert_ids.shape[0], expand_x.shape[1])
    yield y
    active, total = combine.sums()
    y[active] = total.to(y.dtype)


def npu_moe_distribute_combine_add_rms_norm(
    expand_x: Tensor,
    expert_ids: Tensor,
    expand_idx: Tensor,
    ep_send_counts: Tensor,
    expert_scales: Tensor,
    residual_x: Tensor,
    gamma: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    tp_send_counts: Tensor | None = None,
    x_active_mask: Tensor | None = None,
    activation_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    group_list: Tensor | None = None,
    expand_scales: Tensor | None = None,
    shared_expert_x: Tensor | None = None,
    elastic_info: Tensor | None = None,
    ori_x: Tensor | None = None,
    const_expert_alpha_1: Tensor | None = None,
    const_expert_alpha_2: Tensor | None = None,
    const_expert_v: Tensor | None = None,
    group_tp: str = "",
    tp_world_size: int = 0,
    tp_rank_id: int = 0,
    expert_shard_type: int = 0,
    shared_expert_num: int = 1,
    shared_expert_rank_num: int = 0,
    global_bs: int = 0,
    out_dtype: int = 0,
    comm_quant_mode: int = 0,
    group_list_type: int = 0,
    comm_alg: str = "",
    norm_eps: float = 1e-6,
    zero_expert_num: int = 0,
    copy_expert_num: int = 0,
    const_expert_num: int = 0,
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The normalised sums, the inverse of each one's RMS, and the sums."""
    checks.dimensions("expand_x", expand_x, 2)
    special = zero_expert_num, copy_expert_num, const_expert_num
    domain = Domain.checked(
        expert_ids,
        x_active_mask,
        expand_x.shape[1],
        (group_ep, ep_world_size, ep_rank_id, moe_expert_num),
        (shared_expert_num, shared_expert_rank_num),
        global_bs,
        sum(special),
        (
            elastic_info,
            expert_shard_type,
            tp_world_size - 1,
            activation_scale,
            weight_scale,
            group_list,
            out_dtype,
            group_list_type,
        ),
    )
    combine = _Combine(
        domain,
        _Results(expand_x, expand_idx, ep_send_counts, expand_scales, comm_alg, comm_quant_mode),
        _Tokens(expert_ids, expert_scales, x_active_mask, shared_expert_x),
        _Special(special, ori_x, (const_expert_alpha_1, const_expert_alpha_2, const_expert_v)),
    )
    shape = (expert_ids.shape[0], 1, expand_x.shape[1])
    checks.one_of("comm_quant_mode", comm_quant_mode, 0)
    for name, tensor in (("expand_x", expand_x), ("residual_x", residual_x), ("gamma", gamma)):
        checks.typed(name, tensor, (BF16,))
    checks.shaped("residual_x", residual_x, shape)
    checks.shaped("gamma", gamma, shape[2:])
    y, x = expand_x.new_empty(shape), expand_x.new_empty(shape)
    rstd = expand_x.new_empty((shape[0], 1, 1), dtype=torch.float32)
    yield y, rstd, x

    active, total = combine.sums()
    total = total[:, None] + residual_x[active]
    inverse = 1 / ((total * total).sum(2, keepdim=True) / shape[2] + norm_eps).sqrt()
    x[active], rstd[active] = total.bfloat16(), inverse
    y[active] = (total * inverse).bfloat16() * gamma


class _Results(NamedTuple):
    """What the experts of this rank have made, and what dispatch said about it."""

    rows: Tensor
    assist: Tensor
    counts: Tensor
    weights: Tensor | None
    algorithm: str
    compression: int


class _Tokens(NamedTuple):
    ids: Tensor
    weights: Tensor
    mask: Tensor | None
    shared: Tensor | None


class _Special(NamedTuple):
    counts: tuple[int, int, int]
    """Of zero, copy and constant experts."""
    tokens: Tensor | None
    constants: tuple[Tensor | None, Tensor | None, Tensor | None]


class _Combine:
    def __init__(self, domain: Domain, results: _Results, tokens: _Tokens, special: _Special) -> None:
        self._domain, self._results, self._tokens, self._special = domain, results, tokens, special
        batch, hidden = tokens.ids.shape[0], results.rows.shape[1]
        dtype = (checks.typed("expand_x", results.rows, HALF),)
        checks.shaped("expand_x", results.rows, (domain.capacity, hidden))
        checks.typed("assist_info_for_combine", results.assist, (INT32,))
        checks.typed("ep_send_counts", results.counts, (INT32,))
        checks.shaped("ep_send_counts", results.counts, (domain.local_experts * domain.group.size(),))
        checks.typed("expert_scales", tokens.weights, (FP32,))
        checks.shaped("expert_scales", tokens.weights, tokens.ids.shape)
        checks.one_of("comm_alg", results.algorithm, "", "fullmesh", "hierarchy")
        checks.one_of("comm_quant_mode", results.compression, 0, 2, *_MX_ELEMENTS)
        if results.algorithm == "hierarchy":
            checks.shaped(
                "expand_scales",
                checks.given("expand_scales", results.weights, "with hierarchy"),
                (domain.capacity,),
            )
        if tokens.shared is not None:
            checks.require(not domain.shared, "shared_expert_x excludes ranks for shared experts")
            checks.typed("shared_expert_x", tokens.shared, dtype)
            checks.dimensions("shared_expert_x", tokens.shared, 2, 3)
            checks.shaped("shared_expert_x", tokens.shared.flatten(0, -2), (batch, hidden))
        _, copies, constants = special.counts
        needed = [("ori_x", special.tokens, batch)] * bool(copies or constants)
        needed += [("each constant", each, constants) for each in special.constants if constants]
        for name, tensor, rows in needed:
            tensor = checks.given(name, tensor, "by these special experts")
            checks.typed(name, tensor, dtype)
            checks.shaped(name, tensor, (rows, hidden))

    def sums(self) -> tuple[Tensor, Tensor]:
        """Which tokens are active, and their sums in fp32."""
        domain, results, (ids, weights, mask, shared) = self._domain, self._results, self._tokens
        count = int(results.counts[-1])
        checks.require(0 <= count <= len(results.rows), _FOREIGN)
        labels = results.assist[: 3 * count].view(count, 3).long()
        bounds = torch.tensor([domain.group.size(), domain.largest_batch, domain.top_k + domain.shared])
        checks.require(bool(((labels >= 0) & (labels < bounds)).all()), _FOREIGN)
        rows = _compressed(results.rows[:count], results.compression)
        is_hierarchy = results.algorithm == "hierarchy"
        if is_hierarchy and results.weights is not None:
            rows = (
                rows.float() * torch.where(labels[:, 2] < domain.top_k, results.weights[:count], 1)[:, None]
            )
        server = torch.full((count,), domain.group.rank() // _RANKS_PER_SERVER)
        labels, server, rows = domain.exchange(labels[:, 0], [labels, server, rows])

        _, token, slot = labels.unbind(1)
        active = active_pairs(ids, mask)
        total = torch.zeros(len(ids), rows.shape[1])
        for number in server.unique().tolist() if is_hierarchy else ():
            part = torch.zeros_like(total).index_add_(0, token[server == number], rows[server == number])
            total += part.to(results.rows.dtype)
        for k in range(domain.top_k + domain.shared):
            weight = weights[:, k, None] if k < domain.top_k else torch.ones(len(ids), 1)
            if not is_hierarchy:
                total[token[slot == k]] += weight[token[slot == k]] * rows[slot == k].float()
            if k < domain.top_k:
                self._add_special(total, torch.where(active[:, k], ids[:, k] - domain.experts, -1), weight)
        if shared is not None:
            total += shared.view(total.shape)
        return active.any(1), total[active.any(1)]

    def _add_special(self, total: Tensor, number: Tensor, weight: Tensor) -> None:
        """`number` counts from the first special id."""
        (zeros, copies, _), tokens, constants = self._special
        if tokens is None:
            return
        for token in (number >= zeros).nonzero().flatten().tolist():
            result, constant = tokens[token].float(), int(number[token]) - zeros - copies
            if constant >= 0:
                first, second, v = (each[constant].float() for each in constants if each is not None)
                shares = torch.stack([result @ first, result @ second]).softmax(0)
                result = shares[0] * result + shares[1] * v
            total[token] += weight[token] * result


def _compressed(rows: Tensor, mode: int) -> Tensor:
    """The values that the receiver decodes."""
    hidden = rows.shape[1]
    if mode in _MX_ELEMENTS:
        scales = mx_scales(rows, _MX_ELEMENTS[mode]).float().repeat_interleave(MX_BLOCK, 1)[:, :hidden]
        return _MX_ELEMENTS[mode].round(rows / scales) * scales
    if not mode:
        return rows
    runs = torch.nn.functional.pad(rows.float(), (0, -hidden % _COLUMNS_PER_SCALE))
    runs = runs.view(len(rows), runs.shape[1] // _COLUMNS_PER_SCALE, _COLUMNS_PER_SCALE)
    steps = runs.abs().amax(2, keepdim=True) / 127
    codes = (runs / steps).nan_to_num_(0).half().round()
    return (codes * steps.to(rows.dtype).float()).flatten(1)[:, :hidden].to(rows.dtype)
