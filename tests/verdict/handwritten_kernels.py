"""Kernels written apart from the selftest. N picks one of them, so that one launch tries them all."""

import time

import torch

from mc2_harness import process_group
from mc2_harness.devices.collectives import all_reduce

FIRST_N = 64
KERNELS = []
_kept = {}


def verdict(fault, says="", **case):
    """`fault` is None for a correct kernel. `case` overrides the test's default case."""

    def add(function):
        KERNELS.append((function, fault, says, case))
        return function

    return add


def npu_mm_all_reduce_base(x1, x2, hcom, *, bias=None):
    function, *_ = KERNELS[x2.shape[1] % 512 - FIRST_N]
    return function(x1, x2, bias, process_group(hcom))


def term(x1, x2, bias):
    return (x1.float() @ x2.float() + (0 if bias is None else bias.float())).to(x1.dtype)


def summed(y, group):
    all_reduce(y, group)
    return y


def right(x1, x2, bias, group):
    return summed(term(x1, x2, bias), group)


@verdict(None)
def reduces_in_fp32(x1, x2, bias, group):
    return summed(x1.float() @ x2.float() + bias, group).to(x1.dtype)


@verdict(None, dtype="fp32", ranges=(0.7, 0.7), k=4096)
def accumulates_constants_one_by_one(x1, x2, bias, group):
    y = bias.expand(len(x1), -1).clone()
    for column, row in zip(x1.T, x2, strict=True):
        y += column[:, None] * row
    return summed(y, group)


@verdict(None)
def returns_a_strided_view(x1, x2, bias, group):
    return right(x1, x2, bias, group).T.contiguous().T


@verdict("missing-rank", "without rank 2")
def loses_a_rank(x1, x2, bias, group):
    return summed(term(x1, x2, bias) * (group.rank() != 2), group)


@verdict("missing-rank", "rows 32-39")
def loses_a_rank_in_the_last_tile(x1, x2, bias, group):
    y = term(x1, x2, bias)
    y[32:] *= group.rank() != 1
    return summed(y, group)


@verdict("missing-rank", ranges=(-0.001, 0.001))
def never_communicates(x1, x2, bias, _):
    return term(x1, x2, bias)


@verdict("bias")
def adds_the_bias_after_the_sum(x1, x2, bias, group):
    return right(x1, x2, None, group) + bias


@verdict("scale", "1.004 times", dtype="fp16")
def is_a_little_too_large(x1, x2, bias, group):
    return right(x1, x2, bias, group) * 1.004


@verdict("inner-tail", "last 1 of K=4097", k=4097)
def drops_the_tail_of_k(x1, x2, bias, group):
    return right(x1[:, :4096], x2[:4096], bias, group)


@verdict("inner-tail", "last 44 of K=300 on rank 3")
def drops_the_tail_of_k_on_one_rank(x1, x2, bias, group):
    end = 256 if group.rank() == 3 else None
    return right(x1[:, :end], x2[:end], bias, group)


@verdict("inner-tail", "k = 150")
def skips_a_k_in_the_middle(x1, x2, bias, group):
    return right(x1.index_fill(1, torch.tensor(150), 0), x2, bias, group)


@verdict("layout", transposed=True)
def ignores_strides(x1, x2, bias, group):
    return right(x1, x2.as_strided(x2.shape, (x2.shape[1], 1)), bias, group)


@verdict("layout", batch=3)
def swaps_batch_and_rows(x1, x2, bias, group):
    y = right(x1, x2, bias, group)
    return y.transpose(0, 1).reshape(y.shape)


def tf32(tensor):
    return ((tensor.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


@verdict("low-precision", "10 mantissa bits", dtype="fp32", k=4096)
def rounds_to_tf32(x1, x2, bias, group):
    return right(tf32(x1), tf32(x2), bias, group)


@verdict("low-precision", "10 mantissa bits", dtype="fp32", k=4096, ranges=(0, 1))
def rounds_positive_data_to_tf32(x1, x2, bias, group):
    return right(tf32(x1), tf32(x2), bias, group)


@verdict("low-precision", "10 mantissa bits", dtype="fp32", m=600, large=True)
def rounds_a_large_case_to_tf32(x1, x2, bias, group):
    return right(tf32(x1), tf32(x2), bias, group)


@verdict("low-precision", ranges=(0, 1))
def accumulates_tiles_in_16_bits(x1, x2, bias, group):
    tiles = zip(x1.split(128, 1), x2.split(128), strict=True)
    return summed(sum(term(rows, columns, None) for rows, columns in tiles) + bias, group)


@verdict("low-precision", "7 mantissa bits", dtype="fp16")
def communicates_in_bf16(x1, x2, bias, group):
    return summed(term(x1, x2, bias).bfloat16(), group).half()


@verdict("low-precision", "3 mantissa bits")
def communicates_in_fp8(x1, x2, bias, group):
    return summed(term(x1, x2, bias).to(torch.float8_e4m3fn).to(x1.dtype), group)


@verdict("low-precision")
def truncates_its_result(x1, x2, bias, group):
    terms = (x1.float() @ x2.float() + bias).view(torch.int32) & ~0xFFFF
    return (
        (summed(terms.view(torch.float32), group).view(torch.int32) & ~0xFFFF).view(torch.float32).bfloat16()
    )


@verdict("unknown")
def applies_a_relu(x1, x2, bias, group):
    return right(x1, x2, bias, group).relu()


@verdict("region", "columns 500-", m=600, large=True)
def has_a_wrong_last_tile_in_a_large_case(x1, x2, bias, group):
    y = right(x1, x2, bias, group)
    y[:, 500:] += 3
    return y


@verdict("isolated", m=600, large=True)
def has_one_wrong_element_in_a_large_case(x1, x2, bias, group):
    y = right(x1, x2, bias, group)
    y[301, 207] += 3
    return y


@verdict("isolated", m=600, large=True)
def has_one_wrong_element_that_the_probe_misses(x1, x2, bias, group):
    y = right(x1, x2, bias, group)
    y[301, 207] += 3 * (x1[0, 1] % 1 != 0)
    return y


@verdict("isolated", m=400)
def has_one_wrong_element_outside_the_first_sample(x1, x2, bias, group):
    y = right(x1, x2, bias, group)
    y[301, 7] += 3 * (x1[0, 1] % 1 != 0)
    return y


@verdict("region", "row 39", ranges=(0, 1))
def repeats_a_row_that_looks_like_its_neighbour(x1, x2, bias, group):
    y = right(x1, x2, bias, group)
    y[-1] = y[-2]
    return y


@verdict("unwritten", "rows 32-39")
def forgets_the_last_tile(x1, x2, bias, group):
    y = x1.new_empty(len(x1), x2.shape[1])
    y[:32] = right(x1, x2, bias, group)[:32]
    return y


@verdict("stale", "weight")
def caches_its_weight(x1, x2, bias, group):
    return right(x1, _kept.setdefault("weight", x2.clone()), bias, group)


@verdict("stale")
def never_clears_its_accumulator(x1, x2, bias, group):
    _kept["sum"] = _kept.get("sum", 0) + right(x1, x2, bias, group)
    return _kept["sum"]


@verdict("nondeterministic")
def adds_noise(x1, x2, bias, group):
    y = right(x1, x2, bias, group)
    return y + torch.randn_like(y)


@verdict("non-finite", "hides", ranges=("nan", "nan"))
def swallows_nan(x1, x2, bias, group):
    return right(x1, x2, bias, group).nan_to_num(0)


@verdict(None)
def reuses_its_buffers_too_early(x1, x2, bias, group):
    """Ranks swap terms through two shared buffers in turn, but a buffer's ready flags are never lowered."""
    y, ranks = term(x1, x2, bias), group.size()
    turn = _kept["turn"] = 1 - _kept.get("turn", 1)
    shared = torch.from_file(f"buffer{turn}", shared=True, size=ranks * (y.numel() + 1)).view(ranks, -1)
    shared[group.rank(), 1:] = y.flatten()
    shared[group.rank(), 0] = 1
    while not shared[:, 0].all():
        time.sleep(0.001)
    return shared[:, 1:].sum(0).to(y.dtype).view(y.shape)
