"""Examples for the all-to-all, grouped and Engram kernels."""

import torch

from tests.devices.examples import RANKS, Example, W, draw, example

HALF = torch.float16
H, N, EXPERTS = 10, 12, 3


def half(seed, *shape):
    return draw(seed, "fp16", *shape)


@example()
def matmul_all_to_all(rank):
    x1, x2, bias = (
        [half(10 * i + r, *shape) for r in RANKS] for i, shape in enumerate([(7, H), (H, N), (N,)])
    )
    y = torch.cat([(x1[r] @ x2[r] + bias[r]).chunk(W, 1)[rank] for r in RANKS])
    args = (x1[rank].half(), x2[rank].half(), "all", W, bias[rank].half())
    return Example("npu_matmul_all_to_all", args, {}, [(y, HALF)])


@example()
def all_to_all_matmul(rank):
    x1, x2, bias = [half(r, 12, H) for r in RANKS], half(10 + rank, W * H, N), half(20 + rank, N)
    joined = torch.cat([each.chunk(W)[rank] for each in x1], 1)
    args = (x1[rank].half(), x2.half(), "all", W, bias.half())
    return Example("npu_all_to_all_matmul", args, {}, [(joined @ x2 + bias, HALF), (joined, HALF)])


ACTIVATIONS = {
    "GELU": lambda v: v / 2 * (1 + torch.tanh(0.7978845608 * (v + 0.044715 * v**3))),
    "fastgelu": lambda v: v / (1 + torch.exp(-1.702 * v)),
    "silu": lambda v: v / (1 + torch.exp(-v)),
    "relu": lambda v: v * (v > 0),
}


@example((0, "GELU"), (1, "fastgelu"), (0, "silu"), (1, "relu"))
def alltoall_allgather_bmm(rank, shard, act):
    """Ranks 0, 1 and 2, 3 are the EP groups; 0, 2 and 1, 3 the TP groups."""
    x = [half(r, 2 * EXPERTS, 5, H) for r in RANKS]
    mine = slice(rank % 2 * EXPERTS, (rank % 2 + 1) * EXPERTS)
    tokens = torch.cat([torch.cat([x[s][mine], x[2 + s][mine]], 1 if shard else 2) for s in (0, 1)], 1)
    weight, bias = half(10 + rank, EXPERTS, tokens.shape[2], N).div(32).half(), half(20 + rank, EXPERTS, 1, N)
    feature = tokens @ weight.double() + bias
    keywords = {"bias": bias.half(), "shard_type": shard, "act_type": act}
    keywords.update(need_allgather_out=True, need_activation_feature=True)
    expected = [(ACTIVATIONS[act](feature), HALF), (tokens, HALF), (feature, HALF)]
    return Example(
        "npu_alltoall_allgather_bmm", (x[rank].half(), weight, "ep", 2, "tp", 2), keywords, expected
    )


def routing():
    """Rows from each rank for each global expert. Rank 1 sends none, and the experts of rank 2 get none."""
    counts = draw(7, "int32", W, W * EXPERTS, low=0, high=4).long()
    counts[1] = counts[:, 2 * EXPERTS : 3 * EXPERTS] = 0
    return counts.tolist()


@example(("npu_alltoallv_gmm", False), ("npu_alltoallv_gmm", True), ("npu_gmm_alltoallv", True))
def routed(rank, entry, options):
    counts, own = routing(), range(rank * EXPERTS, (rank + 1) * EXPERTS)
    tokens = [[half(100 * s + g, count, H) for g, count in enumerate(counts[s])] for s in RANKS]
    weights = half(10, W * EXPERTS, H, N)
    at_home, at_experts = counts[rank], [counts[s][g] for s in RANKS for g in own]
    by_expert = torch.cat([tokens[s][g] for g in own for s in RANKS])
    weight, keywords, shared = weights[own.start : own.stop].half(), {}, None
    if options:
        mm_x, mm_weight = half(20 + rank, 5, 6), half(30 + rank, 7, 6)
        weight, shared = weight.transpose(1, 2).contiguous(), (mm_x @ mm_weight.t(), HALF)
        keywords.update(
            mm_x=mm_x.half(), mm_weight=mm_weight.half(), trans_gmm_weight=True, trans_mm_weight=True
        )
    if entry == "npu_gmm_alltoallv":
        y = torch.cat([rows @ weights[g] for g, rows in enumerate(tokens[rank])])
        args = (by_expert.half(), weight, "all", W, at_experts, at_home)
        return Example(entry, args, keywords, [(y, HALF), shared])
    y = torch.cat([tokens[s][g] @ weights[g] for g in own for s in RANKS])
    args = (torch.cat(tokens[rank]).half(), weight, "all", W, at_home, at_experts)
    expected = [(y, HALF), shared, (by_expert, HALF) if options else None]
    return Example(entry, args, {**keywords, "permute_out_flag": options}, expected)


def groups(rank):
    x = [half(10 * g + rank, rows, H) for g, rows in enumerate((5, 0, 9))]
    weight, bias = half(40 + rank, 3, H, N), half(50 + rank, 3, N)
    return x, weight.half(), bias.half(), [x[g] @ weight[g] + bias[g] for g in range(3)]


@example((0,), (1,), (2,), (3,))
def grouped_all_reduce(rank, split):
    x, weight, bias, _ = groups(rank)
    sums = [sum(terms) for terms in zip(*(groups(r)[3] for r in RANKS), strict=True)]
    keywords = {"bias": list(bias), "split_item": split, "group_list": [5, 5, 14] if split % 2 else None}
    args = ([each.half() for each in ([torch.cat(x)] if split % 2 else x)], list(weight), "all")
    expected = [(y, HALF) for y in ([torch.cat(sums)] if split > 1 else sums)]
    return Example("npu_grouped_mat_mul_all_reduce", args, keywords, expected)


@example((0,), (1,), (None,))
def grouped_matmul(rank, list_type):
    x, weight, bias, terms = groups(rank)
    if list_type is None:
        args, keywords = ([each.half() for each in x], list(weight)), {"bias": list(bias), "group_type": -1}
        return Example("npu_grouped_matmul", args, keywords, [(term, HALF) for term in terms])
    keywords = {"bias": [bias], "split_item": 3, "group_type": 0, "group_list_type": list_type}
    keywords["group_list"] = torch.tensor([5, 0, 9] if list_type else [5, 5, 14])
    return Example(
        "npu_grouped_matmul", ([torch.cat(x).half()], [weight]), keywords, [(torch.cat(terms), HALF)]
    )


@example((True,), (False,))
def engram(rank, training):
    """Four rows to a rank. Rank 2 asks for nothing, nobody asks rank 3, and 16 lies beyond the table."""
    table = half(1, 4 * W, H)
    ids = [torch.tensor(each, dtype=torch.int32) for each in ([5, 1, 5, 16, 11], [1, 6, 3, 4], [], [5, 8, 0])]
    grads = [half(10 + r, len(ids[r]), H) for r in RANKS]
    expected = [(torch.cat([table, torch.zeros(1, H)])[ids[rank]], HALF)]
    if training:
        sums = torch.zeros(17, H).double().index_add(0, torch.cat(ids), torch.cat(grads))
        asked = torch.tensor([[0, 1, 3], [0, 1, 2], [0, 3], []][rank]).long()
        expected += [(sums[4 * rank + asked], HALF), (asked.double(), torch.int32)]
    keywords = {"storage": table.chunk(W)[rank].half(), "with_grad": training}
    return Example("ElasticBuffer", (ids[rank], grads[rank].half()), keywords, expected)
