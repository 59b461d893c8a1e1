"""Dispatch: each pair sends a copy of its token to its expert's rank."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

import mc2_harness as mc2
from mc2_harness.devices.communicators import Group
from mc2_harness.devices.kernels import Kernels
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Outputs, Value
from mc2_harness.op_interface.limits import Limit
from mc2_harness.tensors.formats import E8M0, INT8
from mc2_harness.tensors.specs import HostInputs, TensorSpec
from op_class.common import require
from op_class.moe.base import ALGORITHMS, Distribute, illegal_examples, model_examples, plain_examples
from op_class.moe.limits import A2, A3, A5, LIMITS
from op_class.moe.quantising import (
    GROUP,
    NONE,
    QUANTS,
    RARE_QUANTS,
    STATIC,
    Quant,
    mx_blocks,
    quantised,
    without_zero_runs,
)

_ALL_QUANTS = QUANTS | RARE_QUANTS
_SMALL = {"bs": 8, "h": 1024, "local_experts": 4, "k": 4}
# The codes of the fp8 dtypes in torch_npu's integer arguments.
_DTYPE_CODES = {"fp8_e5m2": 291, "fp8_e4m3fn": 292}
# Static scales that spread tokens of -1 to 1 over int8, with a few that saturate.
_STATIC_RANGE = (60, 130)


@mc2.register("aclnnMoeDistributeDispatchV2")
class Dispatch(Distribute):
    """Sends each token to the ranks that hold its experts. The received rows are sorted by expert."""

    entry = "npu_moe_distribute_dispatch_v2"
    most_pair_cases: ClassVar[int] = len(QUANTS)
    limits: ClassVar = (
        *LIMITS,
        Limit(
            "quant is none, int8, int8_smooth or given_int4",
            lambda op: op.quant in ("none", "int8", "int8_smooth", "given_int4"),
            A2,
        ),
        Limit(
            "quant is none, int8 or int8_smooth", lambda op: op.quant in ("none", "int8", "int8_smooth"), A3
        ),
        Limit(
            "given_int4 needs fullmesh and an H of at most 5120",
            lambda op: op.quant != "given_int4" or (not op.is_hierarchy and op.h <= 5120),
            A2,
        ),
        Limit("quant is not given_int4", lambda op: op.quant != "given_int4", A5),
        Limit(
            "hierarchy does not support smoothing scales",
            lambda op: not (op.is_hierarchy and op.form.scales),
            A2 + A3,
        ),
        Limit(
            "only hierarchy gives expand_scales", lambda op: op.is_hierarchy or not op.expand_scales, A2 + A3
        ),
    )
    examples = (
        *plain_examples(),
        mc2.Example("plain_fp16", _SMALL | {"dtype": "fp16"}),
        mc2.Example("hierarchy", _SMALL | {"comm_alg": "hierarchy"}),
        mc2.Example("int8_h1025", _SMALL | {"h": 1025, "quant": "int8"}),
        mc2.Example("group_h1032", _SMALL | {"h": 1032, "quant": "group_e4m3"}),
        mc2.Example("mx_h1032", _SMALL | {"h": 1032, "quant": "mx_e1m2"}),
        mc2.Example("h32", _SMALL | {"h": 32}),
    )
    models = tuple(
        model_examples(
            ("", {"expert_token_nums_type": 0}),
            ("_int8", {"expert_token_nums_type": 0, "quant": "int8", "batches": "masked_tokens"}),
        )
    )
    illegal = tuple(illegal_examples())

    quant: str = mc2.choice(
        *_ALL_QUANTS,
        doc="How dispatch quantises the tokens. The prefix sets quant_mode: static is 1, group is 3 "
        "and mx is 4. With no prefix, quant_mode is 2, and each token has one scale. given: x "
        "is already quantised. smooth: each expert has smoothing scales.",
    )
    expert_token_nums_type: int = mc2.choice(
        1, 0, doc="1: expert_token_nums has the number of rows of each expert. 0: it has the cumulative sums."
    )
    expand_scales: bool = mc2.choice(
        False,
        True,
        doc="Also send each token's expert weights, and check them. With comm_alg hierarchy, they "
        "are always sent.",
    )

    @property
    def form(self) -> Quant:
        return _ALL_QUANTS[self.quant]

    @property
    def sends_int32(self) -> bool:
        return self.form.dtype == "int32"

    @property
    def gives_weights(self) -> bool:
        return self.expand_scales or self.is_hierarchy

    def check(self) -> None:
        super().check()
        is_packed = self.form.dtype and self.form.format.bits == 4
        require(not is_packed or self.h % 2 == 0, "h", f"fp4 needs an even H, not {self.h}")
        require(
            not (self.is_hierarchy and self.experts.shared), "comm_alg", "hierarchy has no shared experts"
        )

    def symbol(self, chip: str | None) -> str | None:
        return chip and "aclnnMoeDistributeDispatchV4"

    def inputs(self, rank: int) -> Iterator[TensorSpec]:
        shape, form = (self.tokens(rank), self.h), self.form
        if form.mode != NONE or not form.dtype:
            yield mc2.data("x", shape, self.dtype)
        else:
            yield mc2.data("x", shape, form.dtype, range=(-form.format.largest, form.format.largest))
        yield from self.routing_inputs(rank)
        yield mc2.given("expert_scales", self._weights(rank), "fp32")
        if form.scales:
            yield self._scales(shape[0])

    def _weights(self, rank: int) -> Any:
        """They ascend with the rank and the token, so they also tell which pair a row belongs to."""
        tokens = rank * self.bs + np.arange(self.tokens(rank))[:, None]
        return (tokens + self.random(1, rank).uniform(0.25, 0.75, (len(tokens), self.k))) / max(
            self.ranks * self.bs, 1
        )

    def _scales(self, tokens: int) -> TensorSpec:
        form, h = self.form, self.h
        if form.scales == "mx":
            return mc2.factor("scales", (tokens, mx_blocks(h)), E8M0, range=(0.01, 100))
        if form.mode == NONE:
            return mc2.factor(
                "scales", (tokens,) if form.scales == "token" else (tokens, -(-h // GROUP)), "fp32"
            )
        shapes = {"one": (1,), "channel": (h,), "expert": (self.experts.shared + self.experts.routed, h)}
        bounds = _STATIC_RANGE if form.mode == STATIC else (0.5, 1.5)
        return mc2.factor("scales", shapes[form.scales], "fp32", range=bounds, shared=True)

    def adjusted(self, drawn: HostInputs) -> HostInputs:
        return {"x": without_zero_runs(drawn["x"], self.form)}

    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        rank, form = ops.group.rank, self.form
        traffic = self.traffic(rank)
        rows, scales = ops.take(x.x, traffic.leaving_tokens), x.get("scales")
        if form.mode != NONE:
            by_expert = scales and form.scales == "expert"
            rows, scales = quantised(
                ops, rows, form, ops.take(x.scales, traffic.leaving_experts) if by_expert else scales
            )
        elif scales:
            scales = ops.take(scales.map(_without_pairs), traffic.leaving_tokens)
        leaving = {"expand_x": rows, **({"dynamic_scales": scales} if scales else {})}
        if self.gives_weights:
            pairs = traffic.own.tokens * self.k + traffic.own.slots.clip(max=self.k - 1)
            leaving["expand_scales"] = ops.take(x.expert_scales.map(Tensor.flatten), pairs)
        outputs = {
            name: ops.prefix(self.arrived(each, ops), self.capacity(rank)) for name, each in leaving.items()
        }
        if self.gives_weights and rank < self.experts.shared_ranks:  # a shared expert has no weight
            outputs["expand_scales"] = ops.prefix(ops.take(leaving["expand_scales"], []), self.capacity(rank))
        local = self.experts.on_rank(rank)
        counts = np.bincount(traffic.arrivals[:, 2] - local.start, minlength=len(local))
        return outputs | {
            "expert_token_nums": ops.given(
                counts if self.expert_token_nums_type else counts.cumsum(), "int64"
            )
        }

    def fused(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> dict[str, Tensor]:
        form = self.form
        keywords = self.keywords(x, quant_mode=form.mode, **self._dtype_codes())
        if form.scales:
            keywords["scales"] = _without_pairs(x.scales)
        if self.expand_scales or self.dispatch_takes_weights(kernels.chip):
            keywords["expert_scales"] = x.expert_scales
        if not self.expert_token_nums_type:
            keywords["expert_token_nums_type"] = 0
        rows, scales, _, counts, _, _, weights = kernels.npu_moe_distribute_dispatch_v2(
            x.x, x.expert_ids, *self.group_arguments(group), **keywords
        )
        has_scales = form.mode > STATIC or (form.mode == NONE and form.scales)
        outputs = {"expand_x": _as_stored(rows), "expert_token_nums": counts}
        outputs |= {"dynamic_scales": _as_stored(scales)} if has_scales else {}
        return outputs | ({"expand_scales": weights} if self.gives_weights else {})

    def _dtype_codes(self) -> dict[str, int | None]:
        form = self.form
        if not form.dtype or form.format is INT8:
            return {}
        codes = {"y_dtype": _DTYPE_CODES.get(form.dtype, form.format.code)}
        if form.mode == NONE:
            codes |= {"x_dtype": form.format.code, "scales_dtype": E8M0.code if form.scales == "mx" else None}
        return codes

    def pairs(self, rank: int) -> mc2.Pairs:
        # Users count routed experts from 0. Shared ones get negative numbers.
        arrivals = self.traffic(rank).arrivals - [0, 0, self.experts.shared]
        return mc2.Pairs(
            "expert_ids", arrivals=arrivals.tolist(), sorted_by="expand_scales" * self.is_hierarchy
        )


Dispatch.options = {**Dispatch.options, "quant": tuple(QUANTS), "comm_alg": ALGORITHMS}


def _as_stored(output: Tensor) -> Tensor:
    """New releases of torch have dtypes for fp4 and e8m0, which are compared as bytes."""
    return output.view(torch.uint8) if str(output.dtype).endswith(("_x2", "e8m0fnu")) else output


def _without_pairs(scales: Tensor) -> Tensor:
    """On the device, MX scales lie in pairs on a third axis. Dispatch takes them as a matrix."""
    return scales.flatten(1) if scales.ndim == 3 else scales
