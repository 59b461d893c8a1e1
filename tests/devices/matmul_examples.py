"""Examples for the all-reduce, all-gather and reduce-scatter matmuls, and for their unfused twins."""

from dataclasses import dataclass, field

import torch

from tests.devices.examples import RANKS, Example, W, code, draw, draw_scale, dtype, example, store

M, K, N = 12, 136, 134
EMPTY = torch.empty(0, dtype=torch.float64)


@dataclass
class Operands:
    """One rank's inputs as stored, and `times`: the product of any rank's x1 with this rank's weight."""

    x1: torch.Tensor
    x2: torch.Tensor
    left: torch.Tensor
    times: object
    bias: torch.Tensor = None
    scales: tuple = (None, None)
    keywords: dict = field(default_factory=dict)

    @property
    def term(self):
        return self.times(self.left)


def plain(rank, name, transposed=False, m=M, k=K):
    x1, x2, bias = draw(rank, name, m, k), draw(10 + rank, name, k, N), draw(20 + rank, name, N) * 8
    return Operands(
        store(name, x1), store(name, x2, transposed), x1, lambda x: x @ x2 + bias, store(name, bias)
    )


def quantised(rank, name, mode, transposed=True):
    x1, x2 = draw(rank, name, M, K), draw(10 + rank, name, K, N)
    bias = draw(20 + rank, "fp32", N) * 8
    left, stored_bias = x1, bias.float()
    keywords = {"x1_dtype": code(name), "x2_dtype": code(name)}
    if mode == "tensor":
        scales = draw_scale(30 + rank, "fp32", 1).float(), draw_scale(40 + rank, "fp32", 1).float()
        cut = ((scales[0] * scales[1]).view(torch.int32) >> 13 << 13).view(torch.float32).item()
        weight, bias = x2 * cut, bias * cut
    elif mode == "token":
        s1, s2 = draw_scale(30 + rank, "fp32", M, 1), draw_scale(40 + rank, "fp32", 1, N)
        left, weight, scales = x1 * s1, x2 * s2, (s1.float(), s2.float())
    elif mode == "block":
        s1, s2 = draw_scale(30 + rank, "fp32", 3, 2), draw_scale(40 + rank, "fp32", 2, 3)
        left = x1 * torch.kron(s1, torch.ones(5, 128))[:M, :K]
        weight = x2 * torch.kron(s2, torch.ones(128, 64))[:K, :N]
        bias, stored_bias, scales = 0, None, (s1.float(), s2.float())
        keywords["group_sizes"] = [5, 64, 128]
    else:
        s1, s2 = draw_scale(30 + rank, "fp8_e8m0", M, 3, 2), draw_scale(40 + rank, "fp8_e8m0", N, 3, 2)
        j = torch.arange(K)
        left, weight = x1 * s1[:, j // 64, j % 64 // 32], x2 * s2[:, j // 64, j % 64 // 32].t()
        scales = store("fp8_e8m0", s1), store("fp8_e8m0", s2).transpose(0, 1)
        keywords["group_sizes"] = [1, 1, 32]
    stored = store(name, x1), store(name, x2, transposed)
    return Operands(*stored, left, lambda x: x @ weight + bias, stored_bias, scales, keywords)


def scale_keywords(own, first, second):
    codes = {f"{first}_dtype": 293, f"{second}_dtype": 293} if own.scales[0].dtype == torch.uint8 else {}
    return {first: own.scales[0], second: own.scales[1], "bias": own.bias, **codes, **own.keywords}


PLAIN = [("fp16",), ("bf16", True), ("fp32",), ("fp16", False, 0), ("fp16", False, M, 0)]
BLOCKS = [("fp8_e4m3fn", "block"), ("hif8", "block", False), ("fp8_e5m2", "mx"), ("fp4_e2m1", "mx")]
SCALED = [("fp8_e4m3fn", "tensor"), ("hif8", "tensor"), ("int8", "token"), ("int4", "token", False)]


@example(*PLAIN)
def all_reduce(rank, name, *options):
    ranks = [plain(r, name, *options) for r in RANKS]
    own, shape = ranks[rank], (2, len(ranks[0].left) // 2)
    x3 = [draw(50 + r, name, *shape, N) * 8 for r in RANKS]
    total = sum(each.term for each in ranks).unflatten(0, shape) + sum(x3)
    args, keywords = (
        (own.x1.unflatten(0, shape), own.x2, "all"),
        {"bias": own.bias, "x3": store(name, x3[rank])},
    )
    return Example("npu_mm_all_reduce_base", args, keywords, [(total, dtype(name))])


@example(*PLAIN)
def all_gather(rank, name, *options):
    own, stack = plain(rank, name, *options), torch.cat([plain(r, name, *options).left for r in RANKS])
    expected = [(own.times(stack), dtype(name)), (stack, dtype(name))]
    return Example("npu_all_gather_base_mm", (own.x1, own.x2, "all", W), {"bias": own.bias}, expected)


@example(*PLAIN)
def reduce_scatter(rank, name, *options):
    own, total = plain(rank, name, *options), sum(plain(r, name, *options).term for r in RANKS)
    expected = [(total.tensor_split(W)[rank], dtype(name))]
    return Example("npu_mm_reduce_scatter_base", (own.x1, own.x2, "all", W), {"bias": own.bias}, expected)


@example(*BLOCKS, *SCALED)
def quant_gather(rank, *mode):
    ranks = [quantised(r, *mode) for r in RANKS]
    own = ranks[rank]
    keywords = {**scale_keywords(own, "x1_scale", "x2_scale"), "y_dtype": torch.float32}
    stack = torch.cat([each.x1.double() for each in ranks])
    y = own.times(torch.cat([each.left for each in ranks]))
    expected = [(y, torch.float32), (stack, own.x1.dtype), None]
    return Example("npu_all_gather_quant_mm", (own.x1, own.x2, "all", W), keywords, expected)


@example(*BLOCKS, *SCALED)
def quant_scatter(rank, *mode):
    own, total = quantised(rank, *mode), sum(quantised(r, *mode).term for r in RANKS)
    keywords = {**scale_keywords(own, "x1_scale", "x2_scale"), "y_dtype": torch.float32}
    expected = [(total.chunk(W)[rank], torch.float32), None]
    return Example("npu_quant_mm_reduce_scatter", (own.x1, own.x2, "all", W), keywords, expected)


@example()
def base_gather_with_scales(rank):
    ranks = [quantised(r, "int8", "token") for r in RANKS]
    own = ranks[rank]
    keywords = {
        "x1_scale": own.scales[0],
        "x2_scale": own.scales[1],
        "bias": own.bias,
        "gather_output": False,
    }
    expected = [(own.times(torch.cat([each.left for each in ranks])), torch.bfloat16), (EMPTY, torch.int8)]
    return Example("npu_all_gather_base_mm", (own.x1, own.x2, "all", W), keywords, expected)


@example(*BLOCKS)
def block_all_reduce(rank, *mode):
    own, total = quantised(rank, *mode), sum(quantised(r, *mode).term for r in RANKS)
    keywords = {**scale_keywords(own, "pertoken_scale", "dequant_scale"), "y_dtype": torch.float32}
    return Example("npu_mm_all_reduce_base", (own.x1, own.x2, "all"), keywords, [(total, torch.float32)])


@example(*BLOCKS, ("int8", "token"))
def quant_matmul(rank, *mode):
    own = quantised(rank, *mode)
    keywords = {**scale_keywords(own, "pertoken_scale", "scale"), "output_dtype": torch.float32}
    args = (own.x1, own.x2, keywords.pop("scale"))
    return Example("npu_quant_matmul", args, keywords, [(own.term, torch.float32)])


def dequantised(rank, name, scale_name, pertoken):
    x1, x2 = draw(rank, name, M, K), draw(10 + rank, name, K, N)
    bias_name = "int32" if name == "int8" else "fp32"
    bias, s2 = draw(20 + rank, bias_name, N) * 8, draw_scale(40 + rank, scale_name, N)
    s1 = draw_scale(30 + rank, "fp32", M) if pertoken else torch.ones(M)
    keywords = {"bias": store(bias_name, bias), "dequant_scale": store(scale_name, s2)}
    keywords["pertoken_scale"] = s1.float() if pertoken else None
    return (store(name, x1), store(name, x2), "all"), keywords, (x1 @ x2 + bias) * s2 * s1[:, None]


@example(
    ("int8", "uint64", False, "fp16"),
    ("int8", "bf16", True, "bf16"),
    ("int8", "fp32", True, "fp16"),
    ("fp8_e5m2", "uint64", False, "fp32"),
)
def scaled_all_reduce(rank, name, scale_name, pertoken, out):
    ranks = [dequantised(r, name, scale_name, pertoken) for r in RANKS]
    args, keywords, _ = ranks[rank]
    expected = [(sum(term for *_, term in ranks), dtype(out))]
    return Example("npu_mm_all_reduce_base", args, {**keywords, "y_dtype": torch.float32}, expected)


@example()
def int8_communication(rank):
    """The scales are so coarse that the lossless sum is far from the answer, and one column clips."""
    ranks = [dequantised(r, "int8", "bf16", False) for r in RANKS]
    args, keywords, _ = ranks[rank]
    c1 = torch.tensor([1.0] + [64.0, 128.0, 256.0] * N)[:N]
    sent = [(term.half() / c1).half().round().clamp(-128, 127).double() for *_, term in ranks]
    c2 = c1 * 2
    total = (sum(sent) / 2).round().clamp(-128, 127) * c2
    keywords.update(comm_quant_scale_1=c1.half(), comm_quant_scale_2=c2.half()[None])
    return Example("npu_mm_all_reduce_base", args, keywords, [(total, torch.float16)])


@example()
def fp8_communication(rank):
    def through_fp8(values):
        runs = [(run, 448 / run.abs().amax(1, keepdim=True)) for run in values.split(128, 1)]
        return torch.cat([(run * f).to(torch.float8_e4m3fn).float() / f for run, f in runs], 1)

    # Whole numbers make every term exact, so that both sides round the same values.
    x1, x2 = ([draw(seed + r, "int8", *shape) for r in RANKS] for seed, shape in ((0, (7, K)), (10, (K, N))))
    terms = torch.stack([through_fp8((x1[r] @ x2[r]).float()) for r in RANKS])
    keywords = {"dequant_scale": torch.ones(N), "pertoken_scale": torch.ones(7), "comm_quant_mode": 1}
    args = (store("fp8_e4m3fn", x1[rank]), store("fp8_e4m3fn", x2[rank]), "all")
    expected = [(through_fp8(terms.sum(0)).double(), torch.float32)]
    return Example("npu_mm_all_reduce_base", args, {**keywords, "y_dtype": torch.float32}, expected)


def antiquant(rank, name, group_size, transposed):
    x1, x2, bias = draw(rank, "fp16", M, K), draw(10 + rank, name, K, N), draw(20 + rank, "fp16", N) * 8
    shape = (5, N) if group_size else (1,) if name == "int8" else (N,)
    scale, offset = draw_scale(30 + rank, "fp16", *shape), draw(40 + rank, "fp16", *shape) * (name != "hif8")
    rows = torch.arange(K) // group_size if group_size else ...
    keywords = {"bias": bias.half(), "antiquant_scale": scale.half(), "antiquant_group_size": group_size}
    keywords["antiquant_offset"] = None if name == "hif8" else offset.half()
    term = x1 @ ((x2 + offset[rows]) * scale[rows]) + bias
    return (x1.half(), store(name, x2, transposed)), keywords, term


@example(("int8", 0, False), ("int4", 32, True), ("int4", 0, False), ("hif8", 0, True))
def weight_quant_all_reduce(rank, name, *options):
    args, keywords, _ = antiquant(rank, name, *options)
    expected = [(sum(antiquant(r, name, *options)[2] for r in RANKS), torch.float16)]
    return Example("npu_mm_all_reduce_base", (*args, "all"), {**keywords, "x2_dtype": code(name)}, expected)


@example()
def weight_quant_matmul(rank):
    args, keywords, term = antiquant(rank, "int4", 32, True)
    keywords["weight_dtype"] = code("int4")
    return Example("npu_weight_quant_batchmatmul", args, keywords, [(term, torch.float16)])


@example((0, "fp16"), (1, "bf16"), (1, "int8"))
def gather_quant_bmm(rank, axis, out):
    x1, s1 = [draw(r, "int8", 2, 3, K) for r in RANKS], [draw_scale(30 + r, "fp32", 2, 3) for r in RANKS]
    x2, bias, s2 = draw(10 + rank, "int8", K, N), draw(20 + rank, "int32", N), draw_scale(40, "uint64", N)
    stack, scales = torch.cat(x1, axis), torch.cat(s1, axis)
    y = (stack @ x2 + bias) * s2 * scales[..., None]
    keywords = {"bias": bias.int(), "pertoken_scale": s1[rank].float(), "gather_axis": axis}
    args = (x1[rank].char(), x2.char(), store("uint64", s2), "all", W)
    rounded = y.round().clamp(-128, 127) if out == "int8" else y
    expected = [(rounded, dtype(out)), (stack, torch.int8), (scales, torch.float32)]
    return Example("npu_all_gather_quant_bmm", args, {**keywords, "output_dtype": dtype(out)}, expected)


@example(("quant_all_reduce", "int8", "fp32"), ("quant_reduce_scatter", "fp8_e5m2", "fp8_e8m0"))
def quant_sum(rank, entry, name, scale_name):
    blocks = (2,) if scale_name == "fp32" else (4, 2)
    x = [draw(r, name, 2, 6, 256) for r in RANKS]
    scales = [draw_scale(10 + r, scale_name, 2, 6, *blocks) for r in RANKS]
    total = sum(x[r].view(12, scales[r][0, 0].numel(), -1) * scales[r].view(12, -1, 1) for r in RANKS)
    y = total.view(2, 6, 256) if entry == "quant_all_reduce" else total.view(12, 256).chunk(W)[rank]
    args = (store(name, x[rank]), store(scale_name, scales[rank]), "all", W)
    return Example(entry, args, {"output_dtype": 5, "scales_dtype": code(scale_name)}, [(y, torch.float16)])
