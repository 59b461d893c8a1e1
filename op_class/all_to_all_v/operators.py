"""A grouped matmul beside an uneven all-to-all: tokens travel to their experts, or back from them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field
from torch import Tensor

from mc2_harness import Example, register
from mc2_harness.cases.columns import Integer, Switch
from mc2_harness.devices.communicators import Group
from mc2_harness.devices.kernels import Kernels
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Outputs, Value
from mc2_harness.op_interface.limits import Limit
from mc2_harness.op_interface.placement import layout_of
from mc2_harness.op_interface.saved_form import SavedForm
from mc2_harness.op_interface.space import Point, Size
from mc2_harness.tensors.specs import TensorSpec
from op_class.all_to_all_v.base import SMALL, TOP_K, RoutedMatmul
from op_class.all_to_all_v.routing import Counts, balanced, can_balance, equal_shares, evenly, routed
from op_class.common import require, world_sizes
from op_class.parts.expert_layers import expert_layers
from op_class.parts.model_layers import RANKS
from op_class.parts.saved_forms import (
    integers,
    tensors,
)


def model_cases(down: bool) -> Iterator[Example]:
    """The gate and up projections follow the exchange, and the down projection precedes the way back."""
    for label, layer, tokens in expert_layers():
        k, n = (layer.intermediate, layer.hidden) if down else (layer.hidden, 2 * layer.intermediate)
        rows, experts = tokens * layer.top_k * (RANKS if down else 1), layer.experts // RANKS
        sizes = {"m": rows, "e": experts, "k": k, "n": n, "k2": k, "n2": n}
        point = {"ranks": RANKS, "dtype": "bf16", "shared": layer.has_shared_expert, **sizes}
        shapes = [[rows, k], [experts, k, n], [], [], [tokens, k], [k, n]]
        yield Example(label, point, {"input_tensor_shape": shapes} | ({"top_k": None} if down else {}))


@register("aclnnAlltoAllvGroupedMatMul")
class AlltoAllvGroupedMatMul(RoutedMatmul):
    """Sends each row of gmm_x to its expert, and multiplies the row by that expert's weight."""

    entry = "npu_alltoallv_gmm"
    chips: ClassVar = {"910C": world_sizes(8, 128), "910D": world_sizes(2, 64)}
    result_stem = "alltoallv_gmm"
    sizes: ClassVar = {**RoutedMatmul.sizes, "e": Size(high=48)}
    options: ClassVar = {**RoutedMatmul.options, "permute_out": (False, True)}
    models = tuple(model_cases(down=False))
    illegal = (Example("49_experts", SMALL | {"e": 49}), *RoutedMatmul.illegal)

    permute_out_flag: Switch = Field(False, description="Also return and check the rows that were received.")

    @classmethod
    def first_declarations(cls) -> dict[str, Any]:
        return super().first_declarations() | {"sizes": RoutedMatmul.sizes}

    @property
    def sent_row_bytes(self) -> int:
        return self.gmm_x.shape[1] * self.gmm_x.format.bits // 8

    def draw_counts(self, ranks: int, receivers: Sequence[int], random: np.random.Generator) -> Counts:
        rows, experts = self.rows, self.experts
        if self.routing == "random" and len(receivers) == ranks and can_balance(rows, ranks, experts):
            return balanced(rows, ranks, experts, random)
        return routed(self.routing, [rows] * ranks, experts, receivers, random)

    def counts(self, rank: int) -> tuple[list[int], list[int]]:
        route = self.route(rank)
        return route.held, route.hosted

    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        route = self.route(ops.group.rank)
        permuted = route.to_experts(x.gmm_x, ops)
        return {
            "out": ops.grouped_matmul(permuted, x.gmm_weight, route.expert_ends),
            **self.shared_output(x, ops),
            **({"permute_out": permuted} if self.permute_out_flag else {}),
        }

    def fused(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> dict[str, Tensor]:
        keywords = {"permute_out_flag": True} if self.permute_out_flag else {}
        out, mm_out, permuted = self.call(kernels.npu_alltoallv_gmm, x, group, **keywords)
        return {
            "out": out,
            **({"mm_out": mm_out} if self.mm_out_flag else {}),
            **({"permute_out": permuted} if self.permute_out_flag else {}),
        }

    @classmethod
    def cells(cls, point: Point) -> dict[str, object]:
        return super().cells(point) | {"permute_out_flag": point["permute_out"]}

    def point(self) -> Point:
        return {**super().point(), "permute_out": self.permute_out_flag}

    def saved_form(self, rank: int, chip: str | None) -> SavedForm:
        outputs = [*integers(self.permute_out_flag), *tensors("out", "mm_out", "permute_out")]
        return self.routed_form(
            rank, "all_to_all_v_grouped_matmul", outputs, ("npu_gmm_y.bin", "npu_mm_y.bin")
        )


class _GlobalRows(Size):
    def least(self, ranks: int) -> int:
        return ranks**2


@register("aclnnGroupedMatMulAlltoAllv")
class GroupedMatMulAlltoAllv(RoutedMatmul):
    """Multiplies each row of gmm_x by its expert's weight, and sends the result back to the source rank.

    In the shape [A,H] of gmm_x, A is the number of rows in the whole EP group.
    """

    entry = "npu_gmm_alltoallv"
    chips: ClassVar = {"910C": world_sizes(8, 128), "910D": world_sizes(2, 256)}
    result_stem = "gmm_alltoallv"
    sizes: ClassVar = {**RoutedMatmul.sizes, "m": _GlobalRows(divides_by_ranks=True)}
    options: ClassVar = {**RoutedMatmul.options, "zero_rank": (False,)}
    limits = (
        *RoutedMatmul.limits,
        Limit("every rank receives a row", lambda op: all(any(each.held) for each in op.routes), late=True),
        Limit(
            "a rank's received rows are a multiple of the rows of mm_x",
            lambda op: all(tokens % max(batch, 1) == 0 for tokens, batch in op.tokens_and_batches),
            late=True,
        ),
    )
    examples = tuple(
        Example("shared_expert", SMALL | {"shared": True}) if each.point.get("zero_rank") else each
        for each in RoutedMatmul.examples
    )
    models = tuple(model_cases(down=True))
    illegal = (
        Example("33_experts", SMALL | {"e": 33}),
        *RoutedMatmul.illegal,
        Example("rank_1_gets_nothing", SMALL | {"zero_rank": True}),
        Example("top_k_is_not_whole", SMALL | {"shared": True}, {"top_k": 5}),
    )

    top_k: Annotated[Integer, Field(ge=1)] | None = Field(
        None,
        description="If given, the number of rows in mm_x is the number of received rows divided by top_k. "
        "The case then fits any number of ranks.",
    )

    @classmethod
    def first_declarations(cls) -> dict[str, Any]:
        chips = {"910B": world_sizes(2, 8), **cls.chips}
        return super().first_declarations() | {"chips": chips, "options": RoutedMatmul.options}

    @property
    def sent_row_bytes(self) -> int:
        return self.gmm_weight.shape[-1] * self.gmm_x.format.bits // 8

    def symbol(self, chip: str | None) -> str | None:
        return f"{self.name}V2" if chip == "910B" else None

    def draw_counts(self, ranks: int, receivers: Sequence[int], random: np.random.Generator) -> Counts:
        if self.routing == "random":
            return equal_shares(self.rows, ranks, self.experts, receivers, random)
        held = dict(zip(receivers, evenly(self.rows, len(receivers)), strict=True))
        tokens = [held.get(place, 0) for place in range(ranks)]
        return routed(self.routing, tokens, self.experts, range(ranks), random)

    def counts(self, rank: int) -> tuple[list[int], list[int]]:
        route = self.route(rank)
        return route.hosted, route.held

    def shared_expert(self, rank: int) -> tuple[TensorSpec, ...]:
        shared = super().shared_expert(rank)
        if not shared or not self.top_k:
            return shared
        x, weight = shared
        return replace(x, shape=(-(-sum(self.route(rank).held) // self.top_k), *x.shape[1:])), weight

    def check(self) -> None:
        super().check()
        rows, ranks, column = self.rows, len(layout_of(self).ep_group(0)), "input_tensor_shape"
        whole = f"A={rows} counts the rows of all {ranks} ranks of an EP group"
        require(rows % ranks == 0, column, f"{whole}, so it must be a multiple of {ranks}")
        require(rows >= ranks**2, column, f"{whole}, and must be at least {ranks**2}")

    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        route = self.route(ops.group.rank)
        out = route.from_experts(ops.grouped_matmul(x.gmm_x, x.gmm_weight, route.expert_ends), ops)
        return {"out": out, **self.shared_output(x, ops)}

    def fused(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> dict[str, Tensor]:
        # Only the newest CANN has it on 910B, and only in this mode.
        keywords = {"comm_mode": "aiv"} if kernels.chip == "910B" else {}
        out, mm_out = self.call(kernels.npu_gmm_alltoallv, x, group, **keywords)
        return {"out": out} | ({"mm_out": mm_out} if self.mm_out_flag else {})

    @classmethod
    def cells(cls, point: Point) -> dict[str, object]:
        return super().cells(point) | {"top_k": TOP_K if point["shared"] else None}

    def saved_form(self, rank: int, chip: str | None) -> SavedForm:
        outputs = tensors("out", "mm_out")
        return self.routed_form(
            rank, "grouped_matmul_all_to_all_v", outputs, ("npu_out.bin", "npu_mm_out.bin")
        )
