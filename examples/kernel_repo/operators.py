"""What the kernel must compute."""

import mc2_harness as mc2


@mc2.register("LinearResidual")
class LinearResidual(mc2.Operator):
    """Sums x @ weight over the ranks, and adds a residual."""

    m: int = mc2.size()
    k: int = mc2.size()
    n: int = mc2.size()
    dtype: str = mc2.choice("fp16", "bf16")

    def inputs(self, rank):
        yield mc2.left("x", (self.m, self.k), self.dtype)
        yield mc2.right("weight", (self.k, self.n), self.dtype)
        yield mc2.addend("residual", (self.m, self.n), self.dtype)

    def golden(self, x, ops):
        return {"y": ops.add(ops.all_reduce(ops.matmul(x.x, x.weight)), x.residual)}

    def fused(self, x, kernels, group):
        return {"y": kernels.linear_residual(x.x, x.weight, x.residual, group.hcom)}
