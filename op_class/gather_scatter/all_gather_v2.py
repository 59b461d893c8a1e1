"""All-gather, then matmul, plain or quantised."""

from typing import Any, ClassVar

from pydantic import Field
from torch import Tensor

from mc2_harness import Example, register
from mc2_harness.cases.columns import Switch
from mc2_harness.devices.communicators import Group
from mc2_harness.devices.kernels import Kernels
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Outputs, Value
from mc2_harness.op_interface.limits import Limit
from mc2_harness.op_interface.saved_form import SavedForm
from mc2_harness.op_interface.space import Point, Size
from op_class.common import A2_A3
from op_class.gather_scatter.all_gather import GATHERED_FILES, GATHERED_SIZE, gathered_argument
from op_class.gather_scatter.v2_base import TwoScaleOp
from op_class.gather_scatter.v2_cases import (
    E1M2_INPUTS,
    EXAMPLES,
    FLOAT_MODES,
    HALF_MODES,
    ILLEGAL,
    MX,
    PER_BLOCK,
    PER_TENSOR,
    SMALL,
    W8A8,
)
from op_class.parts.model_layers import column_parallel, decoding
from op_class.parts.modes import OFF_ON, Mode
from op_class.parts.saved_forms import (
    GATHER,
    NULL,
    OUTPUT,
    listed_form,
)

_INTEGER_MODES = (
    Mode.of(dtype="int8", out="fp16", scale="fp32", pertoken=True),
    Mode.of(dtype="int8", out="bf16", scale="fp32"),
    Mode.of(dtype="int8", out="fp16", scale="int64", transposed=True),
    Mode.of(dtype="int8", out="bf16", scale="fp32", pertoken=True, transposed=True),
    Mode.of(dtype="int4", out="fp16", scale="fp32", transposed=True),
    Mode.of(dtype="int4", out="bf16", scale="fp32", pertoken=True, transposed=True),
)


@register("aclnnAllGatherMatmulV2")
class AllGatherMatmulV2(TwoScaleOp):
    """Each rank gathers x1 and its row scales from all ranks, and multiplies the result by its own x2."""

    entry = "npu_all_gather_quant_mm"
    sizes: ClassVar = {"m": Size(), "k": Size(256, 65534), "n": Size()}
    limits = (
        *TwoScaleOp.limits,
        Limit(
            "with per-block scales, M is a multiple of the block size, so that the gathered scales "
            "match the rows",
            lambda op: op.scaling.blocking != "per_block" or op.x1.shape[0] % op.scaling.block[0] == 0,
        ),
        Limit("a bias is not supported", lambda op: not op.is_bias, A2_A3),
        GATHERED_SIZE,
    )
    options: ClassVar = {
        "mode": (*HALF_MODES, *_INTEGER_MODES, *FLOAT_MODES),
        "gather_output": OFF_ON,
    }
    examples = (
        Example("one_token", {"m": 1, "k": 1024, "n": 512}),
        Example("two_blocks", {"mode": PER_BLOCK, "m": 256, "k": 300, "n": 130, "gather_output": True}),
        *EXAMPLES,
    )
    models = (*column_parallel("_mx", mode=MX), *decoding(column_parallel("_w8a8", mode=W8A8)))
    illegal = (
        # The kernel of 910B and 910C does not check the least K, so each folder has one of these two.
        Example("k_below_256", SMALL | {"mode": PER_TENSOR, "k": 128}),
        Example("int8_with_fp16", SMALL | {"mode": W8A8}, {"input_tensor_dtype": ["int8", "fp16", "fp32"]}),
        *ILLEGAL,
        E1M2_INPUTS,
    )

    gather_output: Switch = Field(False, description="Also return and check the gathered x1.")

    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        def by_rank(own: Value) -> Value:
            return ops.all_gather(own.map(lambda tensor: tensor[None]))

        def stacked(value: Value) -> Value:
            return value.map(lambda tensor: tensor.flatten(0, 1))

        gathered, scale = by_rank(x.x1), x.get("x1scale")
        # A block ends with its rank's rows, so the ranks are batches until the product is made.
        output = self.product(x, ops, gathered, by_rank(scale) if scale and not self.per_tensor else scale)
        return {"output": stacked(output)} | ({"gather_out": stacked(gathered)} if self.gather_output else {})

    def fused(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> dict[str, Tensor]:
        keywords = self.keywords(x)
        if kernels.chip in ("910B", "910C"):
            # These have only this mode, which always returns what it gathers.
            keywords["comm_mode"] = "aiv"
        elif not self.gather_output:
            keywords["gather_output"] = False
        y, gathered, _ = kernels.npu_all_gather_quant_mm(x.x1, x.x2, group.hcom, group.size, **keywords)
        return {"output": y} | ({"gather_out": gathered} if self.gather_output else {})

    @classmethod
    def cells(cls, point: Point) -> dict[str, object]:
        return super().cells(point) | {"gather_output": point["gather_output"]}

    def choices(self) -> dict[str, Any]:
        return super().choices() | {"gather_output": self.gather_output}

    def saved_form(self, rank: int, chip: str | None) -> SavedForm:
        rows, depth = self.x1.shape
        # The "aiv" mode always returns what it gathers.
        scratch_shape = (0,) if chip == "910D" else (rows * self.ranks, depth)
        gathered = gathered_argument(self.x1, self.gather_output, scratch_shape)
        arguments = [*self.c_inputs(GATHER, chip), OUTPUT, gathered, NULL]
        return listed_form(self, {"family": "all_gather_matmul"}, arguments, files=GATHERED_FILES)
