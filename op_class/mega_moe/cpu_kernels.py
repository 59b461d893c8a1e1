"""cann_ops_transformer's mega_moe and its buffer, on gloo."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import inf

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2_harness.devices.cpu_kernels import checks, tiling
from mc2_harness.devices.cpu_kernels.checks import Refusal, documented, documented_range, require
from mc2_harness.devices.cpu_kernels.registration import register
from mc2_harness.devices.groups import register_group
from mc2_harness.tensors.formats import (
    BF16,
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    FP32,
    INT4,
    INT8,
    INT32,
    MX_BLOCK,
    Format,
    format_named_by,
    mx_scales,
)

_Tensors = list[Tensor] | None
_ON_THE_WAY_BACK = {0: BF16, 3: E5M2, 4: E4M3}
_CODES_OF_MODE = {0: (BF16,), 2: (INT8,), 4: (E4M3, E5M2, E2M1)}


class SymmBuffer:
    def __init__(self, group: ProcessGroup, settings: list[int]) -> None:
        self.hcom, self.settings = f"mega-moe-{id(group)}", settings
        register_group(self.hcom, group)

    def destroy(self) -> None:
        self.hcom = "a buffer that was destroyed"


def get_symm_buffer_for_mega_moe(
    group: ProcessGroup,
    num_experts: int,
    num_max_tokens_per_rank: int,
    num_topk: int,
    hidden: int,
    intermediate_hidden: int,
    *,
    dispatch_quant_mode: int = 0,
    dispatch_quant_out_dtype: torch.dtype | int | None = None,
    combine_quant_mode: int = 0,
) -> SymmBuffer:
    """The cpu needs no memory in advance, so the buffer only keeps the settings."""
    try:
        checks.one_of("dispatch_quant_mode", dispatch_quant_mode, *_CODES_OF_MODE)
        checks.one_of("combine_quant_mode", combine_quant_mode, *_ON_THE_WAY_BACK)
        legal = _CODES_OF_MODE[dispatch_quant_mode]
        codes = checks.named_format(
            "dispatch_quant_out_dtype", dispatch_quant_out_dtype or BF16.stored, legal
        )
    except Refusal as refusal:
        raise RuntimeError(refusal.worded_for("get_symm_buffer_for_mega_moe")) from None
    sizes = [num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden]
    return SymmBuffer(group, [*sizes, dispatch_quant_mode, legal.index(codes), combine_quant_mode])


def mega_moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    l1_weights: list[Tensor],
    l2_weights: list[Tensor],
    sym_buffer: SymmBuffer,
    *,
    l1_weights_sf: _Tensors = None,
    l2_weights_sf: _Tensors = None,
    l1_bias: _Tensors = None,
    l2_bias: _Tensors = None,
    x_active_mask: Tensor | None = None,
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    activation_params: Mapping[str, float] | None = None,
    weight1_type: int | None = None,
    weight2_type: int | None = None,
    shared_l1_weights: _Tensors = None,
    shared_l2_weights: _Tensors = None,
    shared_l1_weights_sf: _Tensors = None,
    shared_l2_weights_sf: _Tensors = None,
    shared_l1_bias: _Tensors = None,
    shared_l2_bias: _Tensors = None,
) -> tuple[Tensor, Tensor]:
    layers = (
        (l1_weights, l1_weights_sf, l1_bias),
        (l2_weights, l2_weights_sf, l2_bias),
        (shared_l1_weights, shared_l1_weights_sf, shared_l1_bias),
        (shared_l2_weights, shared_l2_weights_sf, shared_l2_bias),
    )
    lists, given = [each or [] for layer in layers for each in layer], activation_params or {}
    outputs: tuple[Tensor, Tensor] = torch.ops.mc2_cpu.mega_moe_layer(
        x,
        topk_ids,
        topk_weights,
        x_active_mask,
        [tensor for each in lists for tensor in each],
        [len(each) for each in lists],
        [weight1_type or 0, weight2_type or 0],
        sym_buffer.hcom,
        sym_buffer.settings,
        activation,
        activation_clamp or 0.0,
        given.get("alpha", 1.702),
        given.get("beta", 1.0),
        given.get("linear_beta", 0.0),
    )
    return outputs


def mega_moe_layer(
    x: Tensor,
    ids: Tensor,
    topk_weights: Tensor,
    mask: Tensor | None,
    tensors: list[Tensor],
    lengths: list[int],
    weight_types: list[int],
    hcom: str,
    settings: list[int],
    activation: str,
    clamp: float,
    alpha: float,
    beta: float,
    linear_beta: float,
) -> Iterator[tuple[Tensor, Tensor]]:
    """`tensors` joins the weights, scales and biases of the four layers. `lengths` parts them again."""
    group = checks.communicator(hcom)
    experts, room, top_k, hidden, inner, quant_mode, choice, combine_mode = settings
    local = checks.divides("num_experts", experts, group.size())
    _check_tokens(x, ids, topk_weights, mask, room, top_k, hidden)
    documented_range("intermediate_hidden", inner, 256, 4096)
    documented(inner % 128 == 0, f"intermediate_hidden must be a multiple of 128, not {inner}")
    checks.one_of("activation", activation, "swiglu", "swiglustep", "swigluoai", "situglu")
    first = _CODES_OF_MODE[quant_mode][choice]
    second, rest = E4M3 if first is E2M1 else first, iter(tensors)
    lists = [[next(rest) for _ in range(length)] for length in lengths]
    forms = (first, hidden, 2 * inner, weight_types[0]), (second, inner, hidden, weight_types[1])
    up, down, shared_up, shared_down = (
        _matrices(*forms[layer % 2], *lists[3 * layer : 3 * layer + 3]) for layer in range(4)
    )
    require(len(up) == len(down) == local, f"each layer needs the weights of {local} experts")
    require(len(shared_up) == len(shared_down) <= 4, "there may be 4 shared experts, each with two weights")
    y, counts = x.new_empty(x.shape), ids.new_empty(local)
    yield y, counts

    def through(rows: Tensor, one: _Matrix, other: _Matrix) -> Tensor:
        gated = _gated(one.times(rows), activation, clamp or inf, alpha, beta, linear_beta)
        return other.times(gated.bfloat16())

    is_active = torch.ones(len(x), dtype=torch.bool) if mask is None else mask != 0
    # A pair travels as its token's row and its expert's number.
    owners = (ids // local).masked_fill(~is_active[:, None], -1)
    places = [(owners == rank).nonzero(as_tuple=True) for rank in range(group.size())]
    tokens, slots = (torch.cat(each) for each in zip(*places, strict=True))
    sent = [len(each) for each, _ in places]
    expected = tiling.start_exchange(torch.tensor(sent), group).wait().tolist()
    wanted = tiling.start_uneven_exchange(ids[tokens, slots] % local, sent, expected, group).wait()
    rows = tiling.start_uneven_exchange(x[tokens], sent, expected, group).wait()
    counts.copy_(wanted.bincount(minlength=local))
    for expert in wanted.unique().tolist():
        rows[wanted == expert] = through(rows[wanted == expert], up[expert], down[expert])
    if combine_mode and len(rows):
        rows = _mx_rounded(rows, _ON_THE_WAY_BACK[combine_mode]).bfloat16()
    results = tiling.start_uneven_exchange(rows, expected, sent, group).wait()
    total = torch.zeros(x.shape).index_add_(
        0, tokens, results.float() * topk_weights[tokens, slots, None].float()
    )
    for one, other in zip(shared_up, shared_down, strict=True):
        total += through(x, one, other)
    y[is_active] = total[is_active].bfloat16()


def _check_tokens(
    x: Tensor, ids: Tensor, weights: Tensor, mask: Tensor | None, room: int, top_k: int, hidden: int
) -> None:
    checks.typed("x", x, (BF16,))
    checks.typed("topk_ids", ids, (INT32,))
    checks.typed("topk_weights", weights, (BF16, FP32))
    checks.dimensions("x", x, 2)
    tokens = x.shape[0]
    require(0 < tokens <= room, f"x has {tokens} tokens, and num_max_tokens_per_rank is {room}")
    checks.shaped("x", x, (tokens, hidden))
    checks.shaped("topk_ids", ids, (tokens, top_k))
    checks.shaped("topk_weights", weights, (tokens, top_k))
    if mask is not None:
        checks.typed("x_active_mask", mask, (INT8,))
        checks.shaped("x_active_mask", mask, (tokens,))
    documented_range("num_topk", top_k, 1, 32)
    documented_range("hidden", hidden, 1024, 8192)
    documented(hidden % 32 == 0, f"hidden must be a multiple of 32, not {hidden}")


@dataclass(frozen=True)
class _Matrix:
    """One weight of one expert."""

    codes: Format
    """What the rows are quantised to."""
    format: Format
    weight: Tensor
    scale: Tensor | None
    bias: Tensor | None

    def times(self, rows: Tensor) -> Tensor:
        if self.scale is None:
            return (rows.float() @ self.weight.float()).bfloat16()
        weight = self.format.decode(self.weight.contiguous().view(self.format.stored)).float()
        if self.codes is not INT8:
            scales = E8M0.decode(self.scale.flatten(1).view(torch.uint8)).float()
            weight *= scales.repeat_interleave(MX_BLOCK, 1)[:, : weight.shape[1]]
            return (_mx_rounded(rows, self.codes) @ weight.T).bfloat16()
        steps = rows.float().abs().amax(1, keepdim=True) / 127
        codes, scale = (rows / steps.where(steps != 0, 1)).round(), self.scale.int().view(torch.float32)
        if self.bias is None:
            return ((codes @ weight * scale).half() * steps).bfloat16()
        # An int8 is multiplied as two int4, which add up to 8 less. The bias brings the 8 back.
        high, low = ((part @ weight * scale).half().float() for part in (codes // 16, codes % 16 - 8))
        return ((16 * high + low + self.bias) * steps).bfloat16()


def _matrices(
    codes: Format,
    k: int,
    n: int,
    code: int,
    weights: list[Tensor],
    scales: list[Tensor],
    biases: list[Tensor],
) -> list[_Matrix]:
    if not weights:
        return []
    form: Format = codes
    shape, scale_shape = (k, n), [n]
    if codes is INT8 and weights[0].dtype == torch.int32:
        form, shape = INT4, (k, n // 8)
    elif codes not in (BF16, INT8):
        form = format_named_by(code) if code else codes
        shape, scale_shape = (n, k * form.bits // 8), [n, tiling.ceil_div(k, 64), 2]
        if weights[0].dim() == 3:
            weights, scales = list(weights[0]), list(scales[0]) if scales else []
    require(len(scales) == len(weights) * (codes is not BF16), "each quantised weight needs a scale")
    require(len(biases) == len(weights) * (form is INT4), "each int4 weight, and no other, needs a bias")
    for weight in weights:
        checks.shaped("a weight", weight, shape)
        require(
            weight.dtype == (torch.int32 if form is INT4 else form.stored), f"a weight must be {form.name}"
        )
    for each in (*scales, *biases):
        checks.shaped("a scale or a bias", each, scale_shape)
    return [
        _Matrix(codes, form, weight, scales[index] if scales else None, biases[index] if biases else None)
        for index, weight in enumerate(weights)
    ]


def _mx_rounded(rows: Tensor, codes: Format) -> Tensor:
    scales = mx_scales(rows, codes).float().repeat_interleave(MX_BLOCK, 1)[:, : rows.shape[1]]
    return codes.round(rows / scales) * scales


def _gated(h: Tensor, name: str, limit: float, alpha: float, beta: float, linear_beta: float) -> Tensor:
    gate, up = h.float().chunk(2, 1)
    match name:
        case "swiglu":
            return F.silu(gate.clamp(max=limit)) * F.hardtanh(up, -limit, limit)
        case "swiglustep":
            return F.silu(gate).clamp(max=limit) * F.hardtanh(up, -limit, limit)
        case "swigluoai":
            return F.silu(alpha * gate.clamp(max=limit)) / alpha * (F.hardtanh(up, -limit, limit) + beta)
    linear = linear_beta * torch.tanh(up / linear_beta) if linear_beta else up
    return beta * torch.tanh(gate / beta) / (1 + torch.exp(-gate)) * linear


# mega_moe calls it as a torch operator, so that graph scenes can compile it.
register(mega_moe_layer)
