"""Matmul, plain or quantised, then reduce-scatter."""

from typing import ClassVar

from torch import Tensor

from mc2_harness import Example, register
from mc2_harness.devices.communicators import Group
from mc2_harness.devices.kernels import Kernels
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Outputs, Value
from mc2_harness.op_interface.limits import Limit
from mc2_harness.op_interface.saved_form import SavedForm
from mc2_harness.op_interface.space import Size
from op_class.common import require_even_shares
from op_class.gather_scatter.reduce_scatter import PRODUCT_SIZE
from op_class.gather_scatter.v2_base import TwoScaleOp
from op_class.gather_scatter.v2_cases import (
    E1M2_INPUTS,
    EXAMPLES,
    FLOAT_MODES,
    HALF_MODES,
    ILLEGAL,
    MX,
    SMALL,
    W8A8,
)
from op_class.parts.model_layers import decoding, row_parallel
from op_class.parts.modes import Mode
from op_class.parts.quant_formats import (
    E4M3,
    E5M2,
)
from op_class.parts.saved_forms import (
    NULL,
    OUTPUT,
    REDUCE,
    listed_form,
)

_INTEGER_MODES = (
    Mode.of(dtype="int8", out="fp16", scale="fp32", pertoken=True, bias=True),
    Mode.of(dtype="int8", out="bf16", scale="fp32"),
    Mode.of(dtype="int8", out="fp16", scale="int64", bias=True, transposed=True),
    Mode.of(dtype="int8", out="bf16", scale="fp32", pertoken=True, transposed=True),
)
# MX cases that have run on 950PR, on 4 ranks: K, N, x1, x2, the output, and the inputs' ranges.
_RUN_BY_USERS = (
    (3696, 8192, E4M3, None, "fp32", [(-10, 10), (-7, 7), (-5, 5)]),
    (3696, 8192, E5M2, None, "fp16", [(-7, 7), (-7, 7), (-10, 10)]),
    (1536, 12288, E4M3, None, "bf16", [(-7, 7), (-7, 7), (0, 10)]),
    (1536, 12288, E5M2, None, "fp32", [(-5, 5), (-5, 5), (-1, 1)]),
    (1024, 8192, E4M3, None, "fp32", [(-7, 7), (-7, 7), (-1, 1)]),
    (1024, 8192, E5M2, E4M3, "bf16", [(-5, 5), (-10, 0), (-1, 1)]),
    (1024, 8192, E4M3, E5M2, "bf16", [(0, 10), (-7, 7), (-5, 5)]),
    (1024, 8192, E5M2, None, "fp16", [(-10, 0), (-7, 7), (0, 10)]),
)


def _users_case(k: int, n: int, x1: str, x2: str | None, out: str, ranges: object) -> Example:
    mode = Mode.of(dtype=x1, dtype2=x2, out=out, blocking="mx", bias=True, transposed=True)
    point = {"ranks": 4, "mode": mode, "m": 8192, "k": k, "n": n}
    return Example(f"8192_{k}_{n}_{mode}", point, {"input_tensor_range": ranges})


@register("aclnnMatmulReduceScatterV2")
class MatmulReduceScatterV2(TwoScaleOp):
    """Sums the scaled x1 @ x2 + bias over the ranks. Rank r keeps row block r of the sum."""

    entry = "npu_quant_mm_reduce_scatter"
    sizes: ClassVar = {"m": Size(divides_by_ranks=True), "k": Size(256, 65534), "n": Size()}
    limits = (
        *TwoScaleOp.limits,
        Limit("int4 is not supported", lambda op: op.x1.format.name != "int4"),
        PRODUCT_SIZE,
    )
    options: ClassVar = {"mode": (*HALF_MODES, *_INTEGER_MODES, *FLOAT_MODES)}
    examples = EXAMPLES
    models = (
        *decoding(row_parallel("_mx", mode=MX)),
        *row_parallel("_w8a8", mode=W8A8),
        *(_users_case(*case) for case in _RUN_BY_USERS),
    )
    illegal = (
        Example("k_below_256", SMALL | {"k": 128}),
        *ILLEGAL,
        Example("m_does_not_divide", SMALL | {"m": 33}),
        E1M2_INPUTS,
        Example("block_size_128", SMALL, {"block_size": 128}),
    )

    def check_shapes(self) -> None:
        super().check_shapes()
        require_even_shares(self.x1.shape[0], self.ranks)

    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        return {"output": ops.reduce_scatter(self.product(x, ops, x.x1, x.get("x1scale")))}

    def fused(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> dict[str, Tensor]:
        y, _ = kernels.npu_quant_mm_reduce_scatter(x.x1, x.x2, group.hcom, group.size, **self.keywords(x))
        return {"output": y}

    def saved_form(self, rank: int, chip: str | None) -> SavedForm:
        return listed_form(self, {"family": "reduce_scatter"}, [*self.c_inputs(REDUCE, chip), OUTPUT, NULL])
