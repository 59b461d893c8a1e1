"""An all-to-all over EP and an all-gather over TP, then a batched matmul and an activation."""

from typing import Annotated, ClassVar

from pydantic import Field
from torch import Tensor

from mc2_harness import Example, register
from mc2_harness.cases.columns import Integer, OneOf, Switch, Word
from mc2_harness.devices.communicators import Group
from mc2_harness.devices.kernels import Kernels
from mc2_harness.golden.small_ops import ACTIVATIONS, SmallOps
from mc2_harness.golden.values import Inputs, Outputs, Value
from mc2_harness.op_interface.limits import Limit
from mc2_harness.op_interface.saved_form import Argument, SavedForm
from mc2_harness.op_interface.space import Point, Size
from op_class.common import HALF, no_fp32, require
from op_class.expert_bmm import groups
from op_class.expert_bmm.base import COMMON_EXAMPLES, SMALL, ExpertBatchMatmul, model_cases
from op_class.parts.expert_checks import MAX_AXIS, bias_dtype, bias_limit, require_axes, require_one_dtype
from op_class.parts.saved_forms import (
    integers,
    listed_form,
    tensors,
    with_outer_reference,
)


@register("aclnnAlltoAllAllGatherBatchMatMul")
class AlltoAllAllGatherBatchMatMul(ExpertBatchMatmul):
    """Runs an all-to-all over EP, an all-gather over TP and a batched matmul, with bias and activation."""

    entry = "npu_alltoall_allgather_bmm"
    result_stem = "alltoall_allgather_bmm"
    # Local experts, the last two axes of x1, and M/tp.
    sizes: ClassVar = {"e": Size(high=32), "m": Size(), "k": Size(high=MAX_AXIS), "n": Size(high=MAX_AXIS)}
    limits = (
        no_fp32(lambda op: op.x1),
        bias_limit(lambda op: (op.x1, op.bias)),
        groups.SIZES_ARE_LISTED,
        Limit(f"E is at most {groups.MOST_EXPERTS}", lambda op: op.x1.shape[0] <= groups.MOST_EXPERTS),
        Limit(f"H is at most {MAX_AXIS}", lambda op: op.x2.shape[1] <= MAX_AXIS),
        Limit(
            "need_activation_feature needs an act_type",
            lambda op: not op.need_activation_feature or op.act_type != "none",
        ),
        groups.IS_GRID,
    )
    options: ClassVar = {
        "dtype": HALF,
        "shard_type": (0, 1),
        "transposed": (False, True),
        "bias_axes": (None, 2, 3),
        "activation": (None, *ACTIVATIONS),
        "gather_out": (False, True),
        "feature": (False, True),
        "tp": (2, 4),
    }
    examples = (
        Example("hidden_sharded", SMALL | {"gather_out": True}),
        Example("tokens_sharded", SMALL | {"shard_type": 1, "gather_out": True, "bias_axes": 3}),
        *(Example(name, SMALL | {"activation": name, "feature": True}) for name in ACTIVATIONS),
        *(Example(f"{experts}_experts", SMALL | {"e": experts}) for experts in (16, 17, 32)),
        *COMMON_EXAMPLES,
    )
    models = tuple(model_cases(lambda layer: {"k": layer.hidden, "n": layer.intermediate}))
    illegal = (
        Example("33_experts", SMALL | {"e": 33}),
        Example("e_does_not_divide", SMALL, {"input_tensor_shape": [[5, 8, 32], [2, 64, 16]]}),
        Example("h_differs", SMALL, {"input_tensor_shape": [[4, 8, 32], [2, 32, 16]]}),
        Example("dtypes_differ", SMALL, {"input_tensor_dtype": ["fp16", "bf16"]}),
        Example("feature_without_activation", SMALL, {"need_activation_feature": True}),
    )

    shard_type: Annotated[Integer, OneOf(0, 1)] = Field(
        description="0: x1 is [E,C,H/tp]. 1: x1 is [E,C/tp,H]. In both cases, x2 is [E/ep,H,M/tp]."
    )
    act_type: Annotated[Word, OneOf("none", *ACTIVATIONS)] = Field("none", description="The activation.")
    is_bias: Switch = Field(
        False, description="Add the bias (the third input). Its shape is [E/ep,M/tp] or [E/ep,1,M/tp]."
    )
    is_trans: Switch = Field(
        False, description="x2 is stored transposed. Still write the shape that is not transposed."
    )
    need_allgather_out: Switch = Field(False, description="Also return and check the gathered x1.")
    need_activation_feature: Switch = Field(
        False, description="Also return and check the values before the activation."
    )

    def check(self) -> None:
        (ep, tp), x1, x2, column = groups.sizes_of(self), self.x1, self.x2, "input_tensor_shape"
        require_axes(x1, "E,C/tp,H" if self.shard_type else "E,C,H/tp")
        require_axes(x2, "E/ep,H,M/tp")
        local, hidden, n = x2.shape
        require(local > 0, column, "x2 has no experts")
        message = f"x1 has E={x1.shape[0]}, but {ep} EP ranks with {local} experts each have {ep * local}"
        require(x1.shape[0] == ep * local, column, message)
        brought = x1.shape[2] * (1 if self.shard_type else tp)
        message = (
            f"with shard_type {self.shard_type} and tp_size {tp}, x1 makes H={brought}, but x2 has H={hidden}"
        )
        require(brought == hidden, column, message)
        require_one_dtype(x1, x2)
        self.check_bias(local, n)

    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        local = x.x2.shape[0]
        received = ops.ep.all_to_all(x.x1.map(lambda x1: x1.unflatten(0, (-1, local))))
        shards = ops.tp.all_gather(received.map(lambda blocks: blocks[None]))  # [tp, ep, expert, token, H]
        if self.shard_type:
            gathered = shards.map(lambda rows: rows.permute(2, 1, 0, 3, 4).flatten(1, 3))
        else:
            gathered = shards.map(lambda rows: rows.permute(2, 1, 3, 0, 4).flatten(3).flatten(1, 2))
        bias = x.bias.map(lambda rows: rows.flatten(1)[:, None]) if self.is_bias else None
        feature = ops.add(ops.matmul(gathered, x.x2), bias)
        return {
            "output": feature if self.act_type == "none" else ops.activation(feature, self.act_type),
            **({"gather_out": gathered} if self.need_allgather_out else {}),
            **({"bmm_out": feature} if self.need_activation_feature else {}),
        }

    def fused(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> dict[str, Tensor]:
        settings = {
            "shard_type": self.shard_type,
            "act_type": "" if self.act_type == "none" else self.act_type,
            "need_allgather_out": self.need_allgather_out,
            "need_activation_feature": self.need_activation_feature,
        }
        keywords = {**x.given("bias"), **{name: value for name, value in settings.items() if value}}
        ep, tp = group.ep, group.tp
        y, gathered, feature = kernels.npu_alltoall_allgather_bmm(
            x.x1, x.x2, ep.hcom, ep.size, tp.hcom, tp.size, **keywords
        )
        return {
            "output": y,
            **({"gather_out": gathered} if self.need_allgather_out else {}),
            **({"bmm_out": feature} if self.need_activation_feature else {}),
        }

    @classmethod
    def cells(cls, point: Point) -> dict[str, object]:
        (ep, tp), e, k, n, dtype = groups.sizes_for(point), point["e"], point["k"], point["n"], point["dtype"]
        bias = [e, 1, n] if point["bias_axes"] == 3 else [e, n]
        return {
            "ep_size": ep,
            "tp_size": tp,
            "input_tensor_shape": [
                [ep * e, point["m"], k],
                [e, k if point["shard_type"] else tp * k, n],
                bias,
            ],
            "input_tensor_dtype": [dtype, dtype, bias_dtype(dtype)],
            "input_tensor_range": [(-1, 1)] * 3,
            "shard_type": point["shard_type"],
            "act_type": point["activation"],
            "is_bias": bool(point["bias_axes"]),
            "is_trans": point["transposed"],
            "need_allgather_out": point["gather_out"],
            "need_activation_feature": bool(point["feature"] and point["activation"]),
        }

    def point(self) -> Point:
        (_, m, k), (e, _, n) = self.x1.shape, self.x2.shape
        return {
            "e": e,
            "m": m,
            "k": k,
            "n": n,
            "dtype": self.x1.format.name,
            "shard_type": self.shard_type,
            "transposed": self.is_trans,
            "bias_axes": len(self.bias.shape) if self.bias else None,
            "activation": None if self.act_type == "none" else self.act_type,
            "gather_out": self.need_allgather_out,
            "feature": self.need_activation_feature,
            "tp": max(groups.sizes_of(self)[1], 2),
        }

    def saved_form(self, rank: int, chip: str | None) -> SavedForm:
        activation = ("none", "gelu", "silu", "relu", "fastgelu").index(self.act_type)
        arguments = [
            *tensors("x1", "x2", "bias"),
            *(Argument("group", name) for name in ("ep", "tp")),
            *integers(*groups.sizes_of(self), self.shard_type, activation),
            *tensors("output", "gather_out", "bmm_out"),
        ]
        files = {
            "output": with_outer_reference("cpu_output", "output"),
            "gather_out": with_outer_reference("cpu_gatherout", "gatherout"),
            "bmm_out": with_outer_reference("cpu_bmmout", "bmmout"),
        }
        family = "all_to_all_all_gather_batch_matmul"
        golden = {"family": family, "shard_type": self.shard_type, "activation": self.act_type}
        return listed_form(self, golden, arguments, files=files)
