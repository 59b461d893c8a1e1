"""What the two batched matmuls share: their inputs, their groups and their cases from models."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from mc2_harness import Example
from mc2_harness.tensors.specs import Role, TensorSpec
from op_class.common import MC2_OP, require
from op_class.expert_bmm import groups
from op_class.parts.expert_checks import require_bias_dtype
from op_class.parts.expert_layers import ExpertLayer, expert_layers
from op_class.parts.model_layers import RANKS

SMALL = {"ranks": 4, "e": 2, "m": 9, "k": 33, "n": 17}
COMMON_EXAMPLES = (
    Example("inf_nan", SMALL, {"input_tensor_range": [("inf", "nan"), (-1, 1)]}),
    Example("consecutive_ep", SMALL, {"ep_ranks_list": [[0, 1], [2, 3]], "tp_ranks_list": [[0, 2], [1, 3]]}),
)


def model_cases(widths: Callable[[ExpertLayer], dict[str, int]]) -> Iterator[Example]:
    """`widths` gives k and n for a layer."""
    for label, layer, tokens in expert_layers():
        if (experts := layer.experts // (RANKS // 2)) <= 32:
            capacity = -(-tokens * layer.top_k // layer.experts)
            sizes = {"e": experts, "m": capacity, **widths(layer)}
            yield Example(label, {"ranks": RANKS, "dtype": "bf16", "shard_type": 1, **sizes})


class ExpertBatchMatmul(MC2_OP):
    """One matmul for each local expert, with communication over both an EP and a TP group."""

    chips: ClassVar = {"910C": groups.GROUP_SIZES}
    established_rule = "A'"
    performance_layout = "always_mask_rate"
    uses_groups = True
    keeps_own_groups = True

    if TYPE_CHECKING:
        # Each operator declares these columns itself, since that sets their order in its workbook.
        is_bias: bool
        is_trans: bool

    @property
    def x1(self) -> TensorSpec:
        return self.listed(0, "x1", Role.LEFT)

    @property
    def x2(self) -> TensorSpec:
        return replace(self.listed(1, "x2", Role.RIGHT), transposed=self.is_trans)

    @property
    def bias(self) -> TensorSpec | None:
        return self.listed(2, "bias", Role.ADDEND) if self.is_bias else None

    def inputs(self, rank: int) -> Iterator[TensorSpec]:
        yield from filter(None, (self.x1, self.x2, self.bias))

    def check_bias(self, experts: int, n: int) -> None:
        if bias := self.bias:
            message = f"the bias is {list(bias.shape)}, expected {[experts, n]} or {[experts, 1, n]}"
            require(bias.shape in ((experts, n), (experts, 1, n)), "input_tensor_shape", message)
            require_bias_dtype(self.x1, bias)
