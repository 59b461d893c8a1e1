"""Combine: the experts' results return to their tokens, and are summed with the pairs' weights."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

import mc2_harness as mc2
from mc2_harness.devices.communicators import Group
from mc2_harness.devices.kernels import Kernels
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Outputs, Value
from mc2_harness.op_interface.limits import Limit
from mc2_harness.tensors.formats import FP32, as_format
from mc2_harness.tensors.specs import HostInputs, TensorSpec
from op_class.common import require
from op_class.moe.base import (
    ALGORITHMS,
    SHARED,
    SHARED_TEXT,
    Distribute,
    illegal_examples,
    model_examples,
    plain_examples,
)
from op_class.moe.limits import A2, A3, CHIPS, LIMITS
from op_class.moe.quantising import PER_TOKEN, RETURN_GROUP, exact_in_int8, through_int8, through_mx
from op_class.moe.traffic import Numbers

_SMALL = {"bs": 8, "h": 1024, "local_experts": 4, "k": 4}
_CONSTANTS = ("const_expert_alpha_1", "const_expert_alpha_2", "const_expert_v")
_MX_RETURNS = {3: "fp8_e5m2", 4: "fp8_e4m3fn"}
_DEFAULT_EPS = 1e-6
_PERIOD = 32
# A softmax over hundreds of experts gives weights this small.
_SMALL_WEIGHT, _ROUND_OF_SMALL_WEIGHTS = 2**-7, 2


def signs_of(experts: Numbers) -> NDArray[np.int8]:
    """Each expert multiplies its rows by a pattern of signs, which repeats along the row.

    That never rounds, and no two experts have the same pattern: each step below can be undone.
    """
    bits = experts.astype(np.uint32) + 1
    for _ in range(2):
        bits *= np.uint32(0x9E3779B1)
        bits ^= bits >> 15
    return np.where(bits[..., None] >> np.arange(_PERIOD, dtype=np.uint32) & 1, np.int8(-1), np.int8(1))


class AfterDispatch(Distribute):
    """Calls dispatch, applies each expert's function, and gives the results to a combine."""

    shared: str = mc2.choice(
        *SHARED,
        "local",
        "local_3d",
        doc=f"{SHARED_TEXT} local, local_3d: the tool passes shared_expert_x, with 2 or 3 axes.",
    )
    quant_mode: int = mc2.choice(
        0,
        PER_TOKEN,
        doc="The quant_mode of dispatch. With 2, dispatch sends int8 rows, and the tool dequantises "
        "them before combine.",
    )

    def check(self) -> None:
        super().check()
        is_local = self.shared.startswith("local")
        require(
            not (is_local and self.experts.shared_ranks),
            "shared",
            "local cannot be used when shared experts have their own ranks",
        )

    def inputs(self, rank: int) -> Iterator[TensorSpec]:
        tokens, special = self.tokens(rank), self.special_experts
        shape = (tokens, self.h)
        yield mc2.data("x", shape, self.dtype)
        yield from self.routing_inputs(rank)
        yield mc2.given("expert_scales", self.weights_of(rank), "fp32")
        if self.shared.startswith("local"):
            yield mc2.addend(
                "shared_expert_x", (1, *shape) if self.shared == "local_3d" else shape, self.dtype
            )
        if special["copy"] or special["const"]:
            yield mc2.data("ori_x", shape, self.dtype)
        for name in _CONSTANTS if special["const"] else ():
            # Small gates keep the softmax away from 0 and 1.
            bound = 1 if name == _CONSTANTS[-1] else 2 / max(self.h, 1) ** 0.5
            yield mc2.data(name, (special["const"], self.h), self.dtype, range=(-bound, bound))

    def weights_of(self, rank: int) -> NDArray[np.float64]:
        """Not drawn by role: the probe's weights would be equal, and would hide their order."""
        random = self.random(1, rank)
        weights = random.uniform(0.05, 1, (self.tokens(rank), self.k))
        if self.routing_round == _ROUND_OF_SMALL_WEIGHTS:
            # A whole token's, so that its pairs can still be told apart.
            weights[random.integers(max(len(weights), 1)) :][:1] *= _SMALL_WEIGHT
        return weights

    def adjusted(self, drawn: HostInputs) -> HostInputs:
        """Dispatch quantises these tokens without loss, so its noise cannot hide a fault of the combine."""
        return {"x": exact_in_int8(drawn["x"])} if self.quant_mode else {}

    def total(self, x: Inputs[Value], ops: SmallOps, residual: Value | None = None) -> Value:
        """Each token's sum in fp32."""
        traffic = self.traffic(ops.group.rank)
        own, (rows, slot_signs) = traffic.own, self.results_and_signs(x, ops)
        results = ops.take(rows, traffic.by_source)
        returned = self.compressed(ops.all_to_all_v(results, traffic.received, traffic.sent), ops)

        # Each slot takes a row of a table: a returned row, a special expert's result, or zeros at its end.
        places = np.full(own.is_sent.shape, -1)
        places[own.tokens, own.slots] = np.arange(len(own.tokens))
        parts = [returned]
        for tokens, slots, part in self._special_results(x, ops):
            places[tokens, slots] = sum(each.shape[0] for each in parts) + np.arange(len(tokens))
            parts.append(part if part.format is returned.format else ops.cast(part, returned.format))
        table = ops.join(parts).map(lambda each: torch.cat([each, each.new_zeros((1, self.h))]))
        terms = ops.take(table, places.flatten() % table.shape[0]).map(
            lambda each: each.reshape(*places.shape, self.h)
        )

        signs = ops.given(np.where(own.is_sent[..., None], slot_signs, 1), "int8")
        addends = [each for each in (x.get("shared_expert_x"), residual) if each]
        if self.is_hierarchy:
            # Each server rounds its own part of the sum.
            terms = ops.apply(_weighted, terms, signs, x.expert_scales, out=self.dtype)
            total: Value = ops.apply(_summed, terms, *addends, out=FP32)
        else:
            total = ops.apply(_weighted_sum, terms, signs, x.expert_scales, *addends, out=FP32)
        return total

    def results_and_signs(self, x: Inputs[Value], ops: SmallOps) -> tuple[Value, NDArray[np.int8]]:
        """This rank's rows, and its slots' signs. Signs commute with every step, so they come last."""
        traffic = self.traffic(ops.group.rank)
        return self.arrived(ops.take(x.x, traffic.leaving_tokens), ops), signs_of(traffic.own.slot_experts)

    def through_experts(self, x: Inputs[Tensor], rows: Tensor) -> Tensor:
        return rows * cast(Tensor, x.prepared)

    def compressed(self, rows: Value, ops: SmallOps) -> Value:
        """What the return trip leaves of the rows."""
        return rows

    def _special_results(self, x: Inputs[Value], ops: SmallOps) -> Iterator[tuple[Any, Any, Value]]:
        """Tokens, slots, and their rows. A zero expert has none."""
        own, special = self.sender(ops.group.rank), self.special_experts
        number = own.ids - self.experts.routed - special["zero"]
        if special["copy"]:
            tokens, slots = (own.active_pairs & (number >= 0) & (number < special["copy"])).nonzero()
            yield tokens, slots, ops.take(x.ori_x, tokens)
        if special["const"]:
            tokens, slots = (own.active_pairs & (number >= special["copy"])).nonzero()
            constants = (ops.take(x[name], number[tokens, slots] - special["copy"]) for name in _CONSTANTS)
            yield tokens, slots, ops.apply(_constant_expert, ops.take(x.ori_x, tokens), *constants)

    def prepare(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> Tensor:
        """What multiplies expand_x: each row's signs by the reference's counts, and NaN in the padding."""
        experts = self.traffic(group.rank).arrivals[:, 2]
        factors = torch.full((max(self.capacity(group.rank), len(experts)), _PERIOD), torch.nan)
        factors[: len(experts)] = torch.from_numpy(signs_of(experts))
        return _along_rows(factors.to(x.x.dtype).to(x.x.device), self.h)

    def fused(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> dict[str, Tensor]:
        keywords = self.keywords(x, quant_mode=self.quant_mode)
        if self.dispatch_takes_weights(kernels.chip):
            keywords["expert_scales"] = x.expert_scales
        rows, scales, assist, _, counts, _, weights = kernels.npu_moe_distribute_dispatch_v2(
            x.x, x.expert_ids, *self.group_arguments(group), **keywords
        )
        if self.quant_mode:
            rows = (rows.float() * scales[:, None]).to(x.x.dtype)
        keywords = self.keywords(x) | x.given("shared_expert_x", "ori_x", *_CONSTANTS)
        if self.comm_alg.startswith("fullmesh_"):  # only dispatch has versions
            del keywords["comm_alg"]
        if self.is_hierarchy:
            keywords["expand_scales"] = weights
        tensors = self.through_experts(x, rows), x.expert_ids, assist, counts, x.expert_scales
        return self.combine(x, kernels, tensors, self.group_arguments(group), keywords)

    @abstractmethod
    def combine(
        self,
        x: Inputs[Tensor],
        kernels: Kernels,
        tensors: tuple[Tensor, ...],
        group: tuple[object, ...],
        keywords: dict[str, Any],
    ) -> dict[str, Tensor]: ...

    def pairs(self, rank: int) -> mc2.Pairs:
        return mc2.Pairs("expert_ids", weights="expert_scales")

    def of_active_tokens(self, ops: SmallOps, **outputs: Value) -> Outputs:
        """Combine does not write the rows of the others."""
        active = self.sender(ops.group.rank).active_tokens
        return (
            {name: ops.masked(each, active) for name, each in outputs.items()} if self.is_masked else outputs
        )


@mc2.register("aclnnMoeDistributeCombineV2")
class Combine(AfterDispatch):
    """After a dispatch, sends the experts' results back and computes the weighted sum for each token."""

    entry = "npu_moe_distribute_combine_v2"
    limits: ClassVar = (
        *LIMITS,
        Limit("comm_quant_mode is 0 or 2", lambda op: op.comm_quant_mode in (0, 2), A2 + A3),
        Limit("comm_quant_mode needs hierarchy", lambda op: op.is_hierarchy or not op.comm_quant_mode, A2),
    )
    examples = (
        *plain_examples(),
        mc2.Example("plain_fp16", _SMALL | {"dtype": "fp16"}),
        mc2.Example("hierarchy", _SMALL | {"comm_alg": "hierarchy"}),
        mc2.Example("int8_h1032", _SMALL | {"h": 1032, "comm_quant_mode": 2}),
        mc2.Example("h1025", _SMALL | {"h": 1025}),
        mc2.Example("h32", _SMALL | {"h": 32}),
    )
    models = tuple(model_examples(("", {}), ("_int8", {"quant_mode": PER_TOKEN, "batches": "masked_tokens"})))
    illegal = tuple(illegal_examples())

    comm_quant_mode: int = mc2.choice(
        0, 2, 3, 4, doc="How combine quantises the results that it sends. 2: int8. 3: MX e5m2. 4: MX e4m3fn."
    )

    def symbol(self, chip: str | None) -> str | None:
        return chip and "aclnnMoeDistributeCombineV4"

    def compressed(self, rows: Value, ops: SmallOps) -> Value:
        if self.comm_quant_mode in _MX_RETURNS:
            return through_mx(ops, rows, _MX_RETURNS[self.comm_quant_mode])
        # Under hierarchy the size of a group is not known, so the coarsest is allowed.
        width = self.h if self.is_hierarchy else RETURN_GROUP
        return through_int8(ops, rows, width, as_format(self.dtype)) if self.comm_quant_mode else rows

    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        return self.of_active_tokens(ops, y=ops.cast(self.total(x, ops), self.dtype))

    def combine(
        self,
        x: Inputs[Tensor],
        kernels: Kernels,
        tensors: tuple[Tensor, ...],
        group: tuple[object, ...],
        keywords: dict[str, Any],
    ) -> dict[str, Tensor]:
        if self.comm_quant_mode:
            keywords["comm_quant_mode"] = self.comm_quant_mode
        return {"y": kernels.npu_moe_distribute_combine_v2(*tensors, *group, **keywords)}


Combine.options = {**Combine.options, "comm_alg": ALGORITHMS}


@mc2.register("aclnnMoeDistributeCombineAddRmsNorm")
class CombineAddRmsNorm(AfterDispatch):
    """Like aclnnMoeDistributeCombineV2, but also adds a residual to each token's sum and applies RMSNorm."""

    entry = "npu_moe_distribute_combine_add_rms_norm"
    chips: ClassVar = dict.fromkeys(("910C", "910D"), CHIPS["910C"])
    limits: ClassVar = tuple(limit for limit in LIMITS if limit.chips != A2)
    examples = (*plain_examples(), mc2.Example("large_eps", _SMALL, {"norm_eps": 0.25}))
    models = tuple(model_examples(("", {})))
    illegal = tuple(illegal_examples())

    dtype: str = mc2.choice("bf16", doc="The dtype of the tokens.")
    comm_alg: str = mc2.choice(
        "default",
        "fullmesh_v1",
        "fullmesh_v2",
        doc="The communication algorithm of dispatch. With default, the tool does not choose an algorithm.",
    )
    norm_eps: float = Field(
        _DEFAULT_EPS, gt=0, le=1, description="RMSNorm adds this value to each row's mean square."
    )

    def symbol(self, chip: str | None) -> str | None:
        return chip and "aclnnMoeDistributeCombineAddRmsNormV2"

    def inputs(self, rank: int) -> Iterator[TensorSpec]:
        yield from super().inputs(rank)
        yield mc2.addend("residual_x", (self.tokens(rank), 1, self.h), self.dtype)
        yield mc2.factor("gamma", (self.h,), self.dtype)

    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        total = self.total(x, ops, x.residual_x).map(lambda rows: rows[:, None])
        y, rstd = ops.apply(_normalised, total, x.gamma, self.norm_eps, out=(self.dtype, FP32))
        return self.of_active_tokens(ops, x=ops.cast(total, self.dtype), rstd=rstd, y=y)

    def combine(
        self,
        x: Inputs[Tensor],
        kernels: Kernels,
        tensors: tuple[Tensor, ...],
        group: tuple[object, ...],
        keywords: dict[str, Any],
    ) -> dict[str, Tensor]:
        if self.norm_eps != _DEFAULT_EPS:
            keywords["norm_eps"] = self.norm_eps
        y, rstd, total = kernels.npu_moe_distribute_combine_add_rms_norm(
            *tensors, x.residual_x, x.gamma, *group, **keywords
        )
        return {"x": total, "rstd": rstd, "y": y}


def _along_rows(pattern: Tensor, width: int) -> Tensor:
    return pattern.repeat(*[1] * (pattern.ndim - 1), -(-width // _PERIOD))[..., :width]


def _weighted(terms: Tensor, signs: Tensor, weights: Tensor) -> Tensor:
    """The slots of shared experts come last, and have no weight."""
    of_shared = weights.new_ones(len(weights), terms.shape[1] - weights.shape[1])
    return terms.mul_(_along_rows(signs * torch.cat([weights, of_shared], 1)[..., None], terms.shape[-1]))


def _summed(terms: Tensor, *addends: Tensor) -> Tensor:
    total = terms.sum(1)
    for addend in addends:
        total += addend.view(total.shape)
    return total


def _weighted_sum(terms: Tensor, signs: Tensor, weights: Tensor, *addends: Tensor) -> Tensor:
    return _summed(_weighted(terms, signs, weights), *addends)


def _constant_expert(token: Tensor, alpha_1: Tensor, alpha_2: Tensor, v: Tensor) -> Tensor:
    """A softmax over two numbers is the sigmoid of their difference."""
    gate = ((token * alpha_1).sum(1, keepdim=True) - (token * alpha_2).sum(1, keepdim=True)).sigmoid()
    return gate * token + (1 - gate) * v


def _normalised(total: Tensor, gamma: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rstd = (total.square().mean(-1, keepdim=True) + eps).rsqrt()
    return total * rstd * gamma, rstd
