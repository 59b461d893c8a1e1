"""A --kernels file whose kernels are slightly wrong. The last axis of the weight chooses the fault."""

import torch
import torch.distributed as dist

from mc2_harness import process_group
from tests.shipped_kernels import kernels

STEP = 16
FAULTS = {}
_CORRECT = kernels()


def faults_of(entry, **faults):
    """Each fault takes the correct kernel, and then that one's arguments."""
    FAULTS[entry], correct = list(faults), _CORRECT[entry]

    def kernel(x, weight, *arguments, **keywords):
        fault = [None, *faults.values()][weight.shape[-1] // STEP - 1]
        given = (x, weight, *arguments)
        return fault(correct, *given, **keywords) if fault else correct(*given, **keywords)

    return kernel


def with_changed(name, change):
    return lambda correct, *given, **keywords: correct(*given, **keywords | {name: change(keywords[name])})


def _residual_not_updated(correct, x1, x2, residual, *rest, **keywords):
    return correct(x1, x2, residual.clone(), *rest, **keywords)


def _returns_the_old_residual(correct, x1, x2, residual, *rest, **keywords):
    return residual.clone(), correct(x1, x2, residual, *rest, **keywords)[1]


def _changes_gamma(correct, x1, x2, residual, gamma, hcom, **keywords):
    outputs = correct(x1, x2, residual, gamma, hcom, **keywords)
    gamma[-1] += 1
    return outputs


def _writes_past_the_residual(correct, x1, x2, residual, *rest, **keywords):
    residual.as_strided((1,), (1,), residual.storage_offset() + residual.numel()).zero_()
    return correct(x1, x2, residual, *rest, **keywords)


def _residual_before_the_sum(correct, x1, x2, residual, gamma, hcom, **keywords):
    dist.all_reduce(residual, group=process_group(hcom))
    return correct(x1, x2, residual, gamma, hcom, **keywords)


def normed_by(divisor):
    def kernel(correct, x1, x2, residual, gamma, hcom, **keywords):
        y, _ = correct(x1, x2, residual, gamma, hcom, **keywords)
        return y, (y.float() / divisor(y.float(), keywords["epsilon"])[..., None] * gamma).to(y.dtype)

    return kernel


def _works_in_place(_, *given, **keywords):
    return _CORRECT["npu_mm_all_reduce_add_rms_norm_"](*given, **keywords)


npu_mm_all_reduce_add_rms_norm = faults_of(
    "npu_mm_all_reduce_add_rms_norm",
    works_in_place=_works_in_place,
    other_epsilon=with_changed("epsilon", lambda _: 1e-6),
)
npu_mm_all_reduce_add_rms_norm_ = faults_of(
    "npu_mm_all_reduce_add_rms_norm_",
    residual_not_updated=_residual_not_updated,
    returns_the_old_residual=_returns_the_old_residual,
    changes_gamma=_changes_gamma,
    writes_past_the_residual=_writes_past_the_residual,
    residual_before_the_sum=_residual_before_the_sum,
    written_otherwise=normed_by(lambda y, e: (y.square().mean(-1) + e).sqrt()),
    mean_over_one_column_less=normed_by(lambda y, e: (y.square().sum(-1) / (y.shape[-1] - 1) + e).sqrt()),
    squares_in_fp16=normed_by(lambda y, e: (y.half().square().float().mean(-1) + e).sqrt()),
    epsilon_after_the_root=normed_by(lambda y, e: y.square().mean(-1).sqrt() + e),
    epsilon_as_a_floor=normed_by(lambda y, e: y.square().mean(-1).clamp(min=e).sqrt()),
)


def _other_shard_type(correct, *given, bias, shard_type):
    like = correct(*given, bias=bias, shard_type=shard_type)
    return correct(*given, shard_type=1 - shard_type).view(like.shape) + (
        like - correct(*given, shard_type=shard_type)
    )


def _groups_swapped(correct, x, weight, ep, ep_size, tp, tp_size, **keywords):
    return correct(x, weight, tp, tp_size, ep, ep_size, **keywords)


npu_bmm_reducescatter_alltoall = faults_of(
    "npu_bmm_reducescatter_alltoall",
    other_shard_type=_other_shard_type,
    groups_swapped=_groups_swapped,
    bias_in_every_term=with_changed("bias", lambda bias: 2 * bias),
    bias_of_the_next_expert=with_changed("bias", lambda bias: bias.roll(1, 0)),
)


def _bias_in_the_other_place(_, x1, x2, hcom, ranks, *, bias, x1_scale, x2_scale, y_dtype, **__):
    sums, scales = x1.float() @ x2.float(), x1_scale[:, None] * x2_scale
    term = sums * scales + bias if x1.is_floating_point() else (sums + bias) * scales
    sent = torch.cat(term.to(y_dtype).chunk(ranks, 1))
    dist.all_to_all_single(y := torch.empty_like(sent), sent, group=process_group(hcom))
    return y


npu_quant_matmul_all_to_all = faults_of(
    "npu_quant_matmul_all_to_all",
    bias_in_the_other_place=_bias_in_the_other_place,
    scale_of_the_next_token=with_changed("x1_scale", lambda scales: scales.roll(1)),
    column_scales_in_bf16=with_changed("x2_scale", lambda scales: scales.bfloat16().float()),
)


def dynamic(*, parts=1, rounds=True, shift=0, bias_is_swapped=False, end=None):
    def kernel(correct, x1, x2, *rest, bias, x2_scale, y_dtype, **keywords):
        _, joined = correct(x1, x2, *rest, bias=bias, x2_scale=x2_scale, y_dtype=y_dtype, **keywords)
        codes = keywords["x1_quant_dtype"] if x2.is_floating_point() else x2.dtype
        rows = (joined.float() * keywords.get("x1_scale", 1)).unflatten(1, (parts, -1))
        largest = torch.finfo(codes).max if codes.is_floating_point else 127
        scales = rows[..., :end].abs().amax(-1, keepdim=True) / largest
        scaled = rows / scales
        if rounds:
            scaled = scaled.clamp(-largest, largest)
            scaled = (scaled if codes.is_floating_point else scaled.round()).to(codes).float()
        sums = (scaled * scales.roll(shift, 0)).flatten(1) @ x2.float() * x2_scale
        is_scaled = codes.is_floating_point != bias_is_swapped
        return (sums + (bias * scales.amax(1) * x2_scale if is_scaled else bias)).to(y_dtype), joined

    return kernel


def _truncates(correct, *given, y_dtype, **keywords):
    exact, joined = correct(*given, y_dtype=torch.float32, **keywords)
    y = exact.to(y_dtype)
    return (y.view(torch.int16) - (y.abs() > exact.abs()).short()).view(y_dtype), joined


npu_all_to_all_quant_matmul = faults_of(
    "npu_all_to_all_quant_matmul",
    written_otherwise=dynamic(),
    quantises_before_the_exchange=dynamic(parts=2),
    does_not_quantise=dynamic(rounds=False),
    scale_of_the_next_token=dynamic(shift=1),
    bias_in_the_other_place=dynamic(bias_is_swapped=True),
    peak_skips_the_last_column=dynamic(end=-1),
    truncates=_truncates,
    no_bias=with_changed("bias", torch.zeros_like),
)


def with_changed_place(place, change):
    def kernel(correct, *given, **keywords):
        return correct(*given[:place], change(given[place]), *given[place + 1 :], **keywords)

    return kernel


def _shared_expert_takes_the_routed_scale(correct, *given, **keywords):
    scale = given[3][0] if given[3].dim() > 1 else given[3]
    return correct(*given, **keywords | {"mm_weight_scale": scale})


_ROUTED_FAULTS = {
    "scale_of_the_next_row": with_changed_place(
        2, lambda scale: scale.roll(1, 0) if scale.dim() > 1 else scale * 1.004
    ),
    "scale_of_the_next_expert": with_changed_place(
        3, lambda scale: scale.roll(1, 0) if scale.dim() > 1 else scale**0
    ),
    "shared_expert_takes_the_routed_scale": _shared_expert_takes_the_routed_scale,
}
npu_alltoallv_quant_gmm = faults_of("npu_alltoallv_quant_gmm", **_ROUTED_FAULTS)
npu_quant_gmm_alltoallv = faults_of("npu_quant_gmm_alltoallv", **_ROUTED_FAULTS)
