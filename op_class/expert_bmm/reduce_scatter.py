"""A batched matmul, then a reduce-scatter over TP and an all-to-all over EP."""

from functools import partial
from typing import Annotated, ClassVar

from pydantic import Field
from torch import Tensor

from mc2_harness import Example, register
from mc2_harness.cases.columns import Integer, OneOf, Switch
from mc2_harness.devices.communicators import Group
from mc2_harness.devices.kernels import Kernels
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Outputs, Value
from mc2_harness.op_interface.limits import Limit
from mc2_harness.op_interface.saved_form import Argument, SavedForm
from mc2_harness.op_interface.space import Point, Size
from op_class.common import HALF, MB, no_fp32, require
from op_class.expert_bmm import groups
from op_class.expert_bmm.base import COMMON_EXAMPLES, SMALL, ExpertBatchMatmul, model_cases
from op_class.parts.expert_checks import MAX_AXIS, bias_dtype, bias_limit, require_axes, require_one_dtype
from op_class.parts.saved_forms import OUTPUT, integers, listed_form, tensors, with_outer_reference


@register("aclnnBatchMatMulReduceScatterAlltoAll")
class BatchMatMulReduceScatterAlltoAll(ExpertBatchMatmul):
    """Runs a batched matmul and a reduce-scatter over TP, adds the bias, and runs an all-to-all over EP."""

    entry = "npu_bmm_reducescatter_alltoall"
    fewest_shipped_cases, most_pair_cases = 0, 5
    # Local experts, M/tp, and the last two axes of the output.
    sizes: ClassVar = {"e": Size(high=32), "m": Size(), "k": Size(high=MAX_AXIS), "n": Size(high=MAX_AXIS)}
    limits = (
        no_fp32(lambda op: op.x1),
        bias_limit(lambda op: (op.x1, op.bias)),
        groups.SIZES_ARE_LISTED,
        Limit(
            f"E is at most {groups.MOST_EXPERTS}",
            lambda op: op.x1.shape[0] * op.ep_size <= groups.MOST_EXPERTS,
        ),
        Limit(f"H is at most {MAX_AXIS}", lambda op: op.x2.shape[2] <= MAX_AXIS),
        groups.IS_GRID,
    )
    options: ClassVar = {
        "dtype": HALF,
        "shard_type": (0, 1),
        "transposed": (False, True),
        "bias_axes": (None, 2, 3),
        "tp": (2, 4),
    }
    examples = (
        Example("hidden_sharded", SMALL | {"bias_axes": 2}),
        Example("tokens_sharded", SMALL | {"shard_type": 1, "bias_axes": 3}),
        Example("32_experts", SMALL | {"e": 32}),
        *COMMON_EXAMPLES,
    )
    models = tuple(model_cases(lambda layer: {"k": layer.intermediate // 2, "n": layer.hidden}))
    illegal = (
        Example("33_experts", SMALL | {"e": 33}),
        Example("m_differs", SMALL, {"input_tensor_shape": [[2, 8, 32], [2, 64, 16]]}),
        Example("h_does_not_divide", SMALL, {"input_tensor_shape": [[2, 8, 32], [2, 32, 17]]}),
        Example(
            "c_does_not_divide", SMALL | {"shard_type": 1}, {"input_tensor_shape": [[2, 6, 32], [2, 32, 16]]}
        ),
        Example("dtypes_differ", SMALL, {"input_tensor_dtype": ["fp16", "bf16"]}),
    )

    shard_type: Annotated[Integer, OneOf(0, 1)] = Field(
        description="0: the output is [E,C,H/tp]. 1: the output is [E,C/tp,H]. In both cases, x1 is "
        "[E/ep,ep*C,M/tp] and x2 is [E/ep,M/tp,H]."
    )
    is_bias: Switch = Field(
        False,
        description="Add the bias (the third input) after the sum. Its shape is [E/ep,1,N] or [E/ep,N], "
        "where N is the output's last size.",
    )
    is_trans: Switch = Field(
        False, description="x2 is stored transposed. Still write the shape that is not transposed."
    )

    @property
    def cuts(self) -> tuple[int, int]:
        """Into how many parts the product's rows and its columns are cut."""
        ep, tp = groups.sizes_of(self)
        return (ep * tp, 1) if self.shard_type else (ep, tp)

    def check(self) -> None:
        cuts, x1, x2, column = self.cuts, self.x1, self.x2, "input_tensor_shape"
        require_axes(x1, "E/ep,ep*C,M/tp")
        require_axes(x2, "E/ep,M/tp,H")
        (local, rows, k), hidden = x1.shape, x2.shape[2]
        require(local > 0, column, "x1 has no experts")
        require(x2.shape[:2] == (local, k), column, f"x2 is {list(x2.shape)}, expected [{local}, {k}, H]")
        for name, size, parts in zip(("ep*C", "H"), (rows, hidden), cuts, strict=True):
            message = (
                f"with shard_type {self.shard_type} and these groups, {name}={size} must divide by {parts}"
            )
            require(size % parts == 0, column, message)
        require_one_dtype(x1, x2)
        self.check_bias(local, hidden // cuts[1])

    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        (ep, tp), tokens = groups.sizes_of(self), x.x1.shape[1] // self.cuts[0]
        # The terms are [tp, expert, ep, token, column].
        if self.shard_type:
            terms = ops.matmul(x.x1, x.x2).map(lambda z: z.unflatten(1, (ep, tp, tokens)).movedim(2, 0))
        else:
            terms = ops.in_column_blocks(tp, partial(ops.matmul, x.x1), x.x2)
            terms = terms.map(lambda z: z.unflatten(2, (ep, tokens)))
        total = ops.tp.reduce_scatter(terms).map(lambda z: z[0].transpose(0, 1))
        bias = x.bias.map(lambda rows: rows.flatten(1)[:, None]) if self.is_bias else None
        return {"output": ops.ep.all_to_all(ops.add(total, bias)).map(lambda y: y.flatten(0, 1))}

    def fused(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> dict[str, Tensor]:
        ep, tp = group.ep, group.tp
        y = kernels.npu_bmm_reducescatter_alltoall(
            x.x1, x.x2, ep.hcom, ep.size, tp.hcom, tp.size, shard_type=self.shard_type, **x.given("bias")
        )
        return {"output": y}

    @classmethod
    def cells(cls, point: Point) -> dict[str, object]:
        (ep, tp), e, k, n, dtype = groups.sizes_for(point), point["e"], point["k"], point["n"], point["dtype"]
        rows, columns = (ep * tp * point["m"], n) if point["shard_type"] else (ep * point["m"], tp * n)
        bias = [e, 1, n] if point["bias_axes"] == 3 else [e, n]
        return {
            "ep_size": ep,
            "tp_size": tp,
            "input_tensor_shape": [[e, rows, k], [e, k, columns], bias],
            "input_tensor_dtype": [dtype, dtype, bias_dtype(dtype)],
            "input_tensor_range": [(-1, 1)] * 3,
            "shard_type": point["shard_type"],
            "is_bias": bool(point["bias_axes"]),
            "is_trans": point["transposed"],
        }

    @classmethod
    def fitted(cls, point: Point, budget_bytes: float) -> Point:
        """Tracing the moves of millions of rows is slow."""
        rows = point["e"] * point["ranks"]
        most = max(budget_bytes, MB) // (rows * (point["k"] + point["n"]))
        return {**point, "m": max(int(min(point["m"], most)), 1)}

    def point(self) -> Point:
        (e, rows, k), (row_parts, column_parts) = self.x1.shape, self.cuts
        return {
            "e": e,
            "m": rows // row_parts,
            "k": k,
            "n": self.x2.shape[2] // column_parts,
            "dtype": self.x1.format.name,
            "shard_type": self.shard_type,
            "transposed": self.is_trans,
            "bias_axes": len(self.bias.shape) if self.bias else None,
            "tp": max(groups.sizes_of(self)[1], 2),
        }

    def saved_form(self, rank: int, chip: str | None) -> SavedForm:
        arguments = [
            *tensors("x1", "x2", "bias"),
            *(Argument("group", name) for name in ("ep", "tp")),
            *integers(*groups.sizes_of(self), self.shard_type),
            OUTPUT,
        ]
        golden = {"family": "batch_matmul_reduce_scatter_all_to_all", "shard_type": self.shard_type}
        files = {"output": with_outer_reference("cpu_output", "output")}
        return listed_form(self, golden, arguments, files=files)
