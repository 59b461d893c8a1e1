"""Operators as another team would write them, with right kernels. It serves as --plugin and as --kernels."""

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F

import mc2_harness as mc2


def rms_norm(y, gamma):
    return y * torch.rsqrt(y.square().mean(-1, keepdim=True) + 1e-6) * gamma


def layer_norm(y, gamma, beta):
    return F.layer_norm(y, y.shape[-1:], gamma, beta, 1e-5)


def swiglu(both):
    gate, up = both.chunk(2, -1)
    return F.silu(gate) * up


def quantise(y):
    scale = y.abs().amax(-1, keepdim=True).clamp(min=1e-6) / 127
    return y / scale, scale


class Summed(mc2.Operator):
    m: int = mc2.size()
    k: int = mc2.size()
    n: int = mc2.size(multiple=8)
    dtype: str = mc2.choice("fp16", "bf16")

    def inputs(self, rank):
        yield mc2.left("x1", (self.m, self.k), self.dtype)
        yield mc2.right("x2", (self.k, self.n), self.dtype)

    def summed(self, x, ops):
        return ops.all_reduce(ops.matmul(x.x1, x.x2))


@mc2.register("AddRmsNorm")
class AddRmsNorm(Summed):
    """Adds a residual to the sum, and normalises the rows."""

    def inputs(self, rank):
        yield from super().inputs(rank)
        yield mc2.addend("residual", (self.m, self.n), self.dtype)
        yield mc2.factor("gamma", (self.n,), self.dtype)

    def golden(self, x, ops):
        y = ops.add(self.summed(x, ops), x.residual)
        return {"y": y, "norm": ops.apply(rms_norm, y, x.gamma)}

    def fused(self, x, kernels, group):
        y = kernels.summed_product(x.x1, x.x2, group.hcom) + x.residual
        return {"y": y, "norm": kernels.rms_norm_kernel(y, x.gamma)}


@mc2.register("LayerNorm")
class LayerNorm(Summed):
    def inputs(self, rank):
        yield from super().inputs(rank)
        yield mc2.factor("gamma", (self.n,), self.dtype)
        yield mc2.addend("beta", (self.n,), self.dtype)

    def golden(self, x, ops):
        return {"out": ops.apply(layer_norm, self.summed(x, ops), x.gamma, x.beta)}

    def fused(self, x, kernels, group):
        return {
            "out": kernels.layer_norm_kernel(kernels.summed_product(x.x1, x.x2, group.hcom), x.gamma, x.beta)
        }


@mc2.register("Softmax")
class Softmax(Summed):
    def golden(self, x, ops):
        return {"out": ops.apply(torch.softmax, self.summed(x, ops), -1)}

    def fused(self, x, kernels, group):
        return {"out": kernels.softmax_kernel(kernels.summed_product(x.x1, x.x2, group.hcom))}


@mc2.register("SwigluMlp")
class SwigluMlp(Summed):
    hidden: int = mc2.size()

    def inputs(self, rank):
        yield mc2.left("x1", (self.m, self.k), self.dtype)
        yield mc2.right("w_in", (self.k, 2 * self.hidden), self.dtype, range=(-0.1, 0.1))
        yield mc2.right("w_out", (self.hidden, self.n), self.dtype, transposed=True)

    def golden(self, x, ops):
        hidden = ops.apply(swiglu, ops.matmul(x.x1, x.w_in))
        return {"out": ops.all_reduce(ops.matmul(hidden, x.w_out))}

    def fused(self, x, kernels, group):
        return {"out": kernels.summed_product(kernels.swiglu_kernel(x.x1, x.w_in), x.w_out, group.hcom)}


@mc2.register("Quantised")
class Quantised(Summed):
    def golden(self, x, ops):
        codes, scale = ops.apply(quantise, self.summed(x, ops), out=("int8", "fp32"))
        return {"codes": codes, "scale": scale}

    def fused(self, x, kernels, group):
        codes, scale = kernels.quantise_kernel(kernels.summed_product(x.x1, x.x2, group.hcom))
        return {"codes": codes, "scale": scale}


@mc2.register("Padded")
class Padded(Summed):
    """Returns the sum in a longer buffer, the sum again with every third row masked, and a handle."""

    opaque_outputs = ("handle",)

    def golden(self, x, ops):
        y = self.summed(x, ops)
        defined = np.arange(self.m) % 3 < 2
        return {
            "buffer": ops.prefix(y, self.m + 5),
            "masked": ops.masked(y, defined),
            "count": ops.given([self.m]),
        }

    def fused(self, x, kernels, group):
        return kernels.padded_kernel(kernels.summed_product(x.x1, x.x2, group.hcom))


@mc2.register("SumOfData")
class SumOfData(mc2.Operator):
    """Has no matmul, and uses its input twice."""

    m: int = mc2.size(divides_by_ranks=True)
    n: int = mc2.size()
    dtype: str = mc2.choice("bf16", "fp16", "fp32")

    def inputs(self, rank):
        yield mc2.data("x", (self.m, self.n), self.dtype)

    def golden(self, x, ops):
        return {"out": ops.add(x.x, ops.all_reduce(x.x))}

    def fused(self, x, kernels, group):
        return {"out": x.x + kernels.summed(x.x, group.hcom)}


def summed(term, hcom):
    total = term.to(torch.float32, copy=True)
    dist.all_reduce(total, group=mc2.process_group(hcom))
    return total.to(term.dtype)


def summed_product(x1, x2, hcom):
    return summed(x1.float() @ x2.float(), hcom).to(x1.dtype)


def rms_norm_kernel(y, gamma):
    """Rounds before gamma, as transformers' models do."""
    return gamma * (y.float() * torch.rsqrt(y.float().square().mean(-1, keepdim=True) + 1e-6)).to(y.dtype)


def layer_norm_kernel(y, gamma, beta):
    return F.layer_norm(y.float(), y.shape[-1:], eps=1e-5).to(y.dtype) * gamma + beta


def softmax_kernel(y):
    powers = (y.float() - y.float().amax(-1, keepdim=True)).exp()
    return (powers / powers.sum(-1, keepdim=True)).to(y.dtype)


def swiglu_kernel(x1, w_in):
    gate, up = (x1.float() @ w_in.float()).to(x1.dtype).chunk(2, -1)
    return F.silu(gate) * up


def quantise_kernel(y):
    peak = y.float().abs().amax(-1, keepdim=True).clamp(min=1e-6)
    return (y.float() * (127 / peak)).round().to(torch.int8), peak / 127


def padded_kernel(y):
    masked = y.clone()
    masked[2::3] = torch.nan
    buffer = torch.cat([y, y.new_empty(5, y.shape[1])])
    count = torch.tensor([len(y)], dtype=torch.int32, device=y.device)
    return {"buffer": buffer, "masked": masked, "count": count, "handle": torch.rand(3)}
