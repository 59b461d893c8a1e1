"""aclnnMegaMoe: its columns, inputs, golden and call."""

from collections.abc import Iterator
from functools import lru_cache, partial
from operator import itemgetter
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field
from torch import Tensor

import mc2_harness as mc2
from mc2_harness.cases.columns import Integer
from op_class.common import require, world_sizes
from op_class.mega_moe import cases
from op_class.mega_moe.activations import ACTIVATIONS, OTHER_PARAMETERS, activate
from op_class.mega_moe.modes import COMBINE_MODES, MODES, SCALE_SHARE, Mode, integer_lists, mx_lists
from op_class.mega_moe.traffic import Traffic
from op_class.parts.expert_routing import RoutedTokens, Routing

_OLDER_WORLD_SIZES = (2, 4, 8, 16, 32, 48, 64, 96, 128)
# The largest code that is drawn. Those of fp8 are small, so that subnormal ones matter.
_PEAK_CODES = {"int8": 127, "int4": 7, "fp4_e2m1": 6, "fp8_e4m3fn": 1, "fp8_e5m2": 2**-8}
# A weight times its scale is about this over sqrt(K). Then h is about 2, where every activation bends.
_GAIN = 6
_SMALL_CASE = {"m": 16, "e": 2, "top_k": 4, "hidden": 800, "intermediate": 256}


@mc2.register("aclnnMegaMoe")
class MegaMoe(RoutedTokens):
    """Sends each token to its experts, runs two matmuls, and sums the weighted results on the source rank."""

    entry = "mega_moe"
    own_communicator = True
    chips: ClassVar = {"910B": _OLDER_WORLD_SIZES, "910C": _OLDER_WORLD_SIZES, "910D": world_sizes(2, 1024)}
    limits = cases.LIMITS
    least_budget_mb = 8
    most_pair_cases, fewest_shipped_cases = 10, 0
    traffic_options = ("routing", "masked", "uneven", "shared_experts")
    cpu_selftest_sizes: ClassVar = {"hidden": 128, "intermediate": 64}
    examples, illegal, models = cases.EXAMPLES, cases.ILLEGAL, tuple(cases.models())
    options: ClassVar = {"mode": tuple(MODES), **RoutedTokens.options, "clamp": (0, 1.5)}

    m: int = mc2.size(1, 4096, doc="The number of tokens on each rank.")
    e: int = mc2.size(1, 1024, doc="The number of experts on each rank.")
    top_k: int = mc2.size(1, 32, doc="The number of experts that each token chooses.")
    hidden: int = mc2.size(1024, 8192, multiple=32, doc="The hidden size of a token.")
    intermediate: int = mc2.size(256, 4096, multiple=128, doc="The intermediate size of an expert.")
    mode: str = mc2.choice(*MODES, doc="The formats of activations and weights. The mx modes are for 910D.")
    topk_dtype: str = mc2.choice("fp32", "bf16", doc="The dtype of topk_weights.")
    masked: bool = mc2.choice(False, True, doc="x_active_mask turns off the last tokens of each rank.")
    uneven: bool = mc2.choice(False, True, doc="In each round one rank has m tokens, and others have fewer.")
    activation: str = mc2.choice(*ACTIVATIONS, doc="The gated activation.")
    tuned: bool = mc2.choice(
        False,
        True,
        doc="For swigluoai and situglu, the tool passes activation_params that are not the defaults.",
    )
    clamp: float = Field(
        0, ge=0, allow_inf_nan=False, description="The argument activation_clamp. 0 means no limit."
    )
    shared_experts: int = mc2.choice(
        0, 1, 2, 3, 4, doc="The number of shared experts. They process every token on the token's own rank."
    )
    combine_dtype: str = mc2.choice(
        *COMBINE_MODES, doc="The format in which combine sends the results back. fp8 uses MX scales."
    )
    listed: bool = mc2.choice(
        False,
        True,
        doc="Pass fp8 weights as a list with one tensor per expert, instead of one stacked tensor.",
    )
    max_tokens: Annotated[Integer, Field(ge=0)] | None = Field(
        None, description="The argument num_max_tokens_per_rank. Empty: the same as m."
    )

    @property
    def formats(self) -> Mode:
        return MODES[self.mode]

    @property
    def has_mask(self) -> bool:
        return self.masked or self.routing == "masked_rank"

    @property
    def parameters(self) -> dict[str, float]:
        return OTHER_PARAMETERS.get(self.activation, {}) if self.tuned else {}

    def pairs(self, rank: int) -> mc2.Pairs:
        return mc2.Pairs("topk_ids", weights="topk_weights")

    def buffer_bytes(self, chip: str) -> int:
        """On 910D the buffer has memory of its own."""
        ranks, is_quantised, back = self.ranks, self.formats.tokens != "bf16", 2 * self.hidden
        there = self.hidden + 512 if is_quantised else back
        sent, received = self.room * self.top_k, self.room * ranks * min(self.top_k, self.e)
        fixed = 10 * 2**20 + 512 * ranks * (ranks * self.e // 128 + 1)
        if chip == "910C":
            return fixed + sent * (there + back + 4 * is_quantised) + max(512 * ranks, 2**19)
        rows = max(received * there + sent * back, sent * there + received * back)
        return (
            fixed + rows + ranks * (576 + 64 * self.e) + 4 * received * is_quantised if chip == "910B" else 0
        )

    def check(self) -> None:
        for name in self.sizes:
            require(getattr(self, name) > 0, name, "must be 1 or more")
        if self.max_tokens is not None:
            require(self.max_tokens >= self.m, "max_tokens", f"must be m={self.m} or more")
        for name in ("hidden", "intermediate"):
            packs = self.formats.weights not in ("int4", "fp4_e2m1") or getattr(self, name) % 8 == 0
            require(packs, name, "must be a multiple of 8 with 4-bit weights")
        require(not self.tuned or bool(self.parameters), "tuned", f"{self.activation} has no parameters")
        can_list = self.formats.weights.startswith("fp8")
        require(can_list or not self.listed, "listed", f"{self.mode} takes its weights in one form only")
        require(
            not (self.formats.is_integer and self.data == "edges"),
            "data",
            "edges has rows of zeros, whose int8 form is not defined",
        )

    def inputs(self, rank: int) -> Iterator[Any]:
        routing, active = _choices(self)
        ids = routing.ids_of(rank)
        yield mc2.left("x", (len(ids), self.hidden), "bf16")
        yield mc2.given("topk_ids", ids)
        for prefix, experts in (("", self.e), ("shared_", self.shared_experts)):
            if experts or not prefix:
                yield from self._layer(f"{prefix}l1", experts, self.hidden, 2 * self.intermediate)
                yield from self._layer(f"{prefix}l2", experts, self.intermediate, self.hidden)
        yield mc2.factor("topk_weights", ids.shape, self.topk_dtype, range=(0.1, 0.9))
        if self.has_mask:
            yield mc2.given("x_active_mask", np.arange(len(ids)) < active[rank], "int8")

    def _layer(self, name: str, experts: int, k: int, n: int) -> Iterator[Any]:
        mode, size = self.formats, _GAIN / max(k, 1) ** 0.5
        peak = _PEAK_CODES.get(mode.weights, size)
        yield mc2.right(name, (experts, k, n), mode.weights, range=(-peak, peak), transposed=mode.is_mx)
        scale = size / peak
        if mode.is_mx:
            blocks = 2 * -(-k // 64)
            yield mc2.factor(f"{name}_scale", (experts, n, blocks), "fp8_e8m0", range=(scale / 2, 2 * scale))
        elif mode.is_integer:
            scale /= SCALE_SHARE
            yield mc2.factor(f"{name}_scale", (experts, n), "fp16", range=(scale / 2, 1.5 * scale))

    def golden(self, x: Any, ops: Any) -> dict[str, Any]:
        traffic = _traffic(self, ops.group.rank)
        tokens = _quantised(ops, x.x, self.formats.tokens)
        arrived = ops.all_to_all_v(ops.take(tokens, traffic.token_of_sent), traffic.sent, traffic.received)
        results = self._experts(x, ops, "", ops.take(arrived, traffic.by_expert), traffic.counts)
        results = ops.take(_quantised(ops, results, self.combine_dtype), traffic.by_source)
        returned = ops.take(ops.all_to_all_v(results, traffic.received, traffic.sent), traffic.by_token)

        active = traffic.tokens
        terms = ops.cast(returned, "fp32").map(lambda rows: rows.reshape(active, self.top_k, self.hidden))
        weights = ops.cast(x.topk_weights, "fp32").map(lambda rows: rows[:active, None])
        y = ops.matmul(weights, terms).map(lambda rows: rows[:, 0])
        for counts in np.eye(self.shared_experts, dtype=int) * active:
            y = ops.add(y, self._experts(x, ops, "shared_", tokens.map(lambda rows: rows[:active]), counts))
        y = ops.cast(y, "bf16")
        return {
            "y": ops.prefix(y, x.x.shape[0]) if self.has_mask else y,
            "expert_token_nums": ops.given(traffic.counts),
        }

    def _experts(self, x: Any, ops: Any, prefix: str, rows: Any, counts: Any) -> Any:
        """The first counts[0] rows pass the first expert, and so on."""
        h = self._product(x, ops, f"{prefix}l1", rows, counts)
        activated = ops.apply(activate, h, self.activation, self.clamp, self.parameters)
        return self._product(
            x, ops, f"{prefix}l2", _quantised(ops, activated, self.formats.activations), counts
        )

    def _product(self, x: Any, ops: Any, layer: str, rows: Any, counts: Any) -> Any:
        """Every code, and every MX value, is exact in bf16."""
        ends, products = counts.cumsum(), []
        for expert in np.flatnonzero(counts).tolist() or [0]:
            weight = x[layer].map(itemgetter(expert))
            if self.formats.is_mx:
                scales = x[f"{layer}_scale"].map(itemgetter(expert))
                weight = ops.from_mx(weight.map(Tensor.t), scales).map(Tensor.t)
            own = rows.map(itemgetter(slice(int(ends[expert] - counts[expert]), int(ends[expert]))))
            products.append(ops.matmul(own, ops.cast(weight, "bf16")))
        if not self.formats.is_integer:
            return ops.join(products)
        scales = ops.take(x[f"{layer}_scale"], np.arange(len(counts)).repeat(counts))
        return ops.apply(lambda sums, scale: sums * scale * SCALE_SHARE, ops.join(products), scales)

    def prepare(self, x: Any, kernels: Any, group: Any) -> tuple[Any, dict[str, list[Tensor]]]:
        """One buffer serves all calls of the case. The weights are brought into the kernel's form."""
        buffer = x.prepared[0] if x.prepared else self._new_buffer(kernels, group)
        mode, lists = self.formats, dict[str, list[Tensor]]()
        for layer, weight in x.given("l1", "l2", "shared_l1", "shared_l2").items():
            if mode.is_mx:
                rows = mode.tokens if layer.endswith("l1") else mode.activations
                forms = mx_lists(mode, rows, weight, x[f"{layer}_scale"], kernels, self.listed)
            elif mode.is_integer:
                forms = integer_lists(mode, weight, x[f"{layer}_scale"], kernels)
            else:
                forms = {"weights": list(weight)}
            lists |= {f"{layer}_{kind}": tensors for kind, tensors in forms.items()}
        return buffer, lists

    def _new_buffer(self, kernels: Any, group: Any) -> Any:
        keywords = self.formats.buffer_keywords
        if combine_mode := COMBINE_MODES[self.combine_dtype]:
            keywords["combine_quant_mode"] = combine_mode
        sizes = self.e * self.ranks, self.room, self.top_k, self.hidden, self.intermediate
        buffer = kernels.get_symm_buffer_for_mega_moe(group.on_device, *sizes, **keywords)
        group.after_case.callback(buffer.destroy)
        return buffer

    @property
    def room(self) -> int:
        return self.m if self.max_tokens is None else self.max_tokens

    def fused(self, x: Any, kernels: Any, group: Any) -> dict[str, Tensor]:
        buffer, lists = x.prepared
        settings = {
            "activation": self.activation != ACTIVATIONS[0] and self.activation,
            "activation_clamp": self.clamp,
            "activation_params": self.parameters,
        }
        keywords = {name: value for name, value in settings.items() if value}
        keywords |= lists | x.given("x_active_mask") | self.formats.call_keywords
        weights = keywords.pop("l1_weights"), keywords.pop("l2_weights")
        y, counts = kernels.mega_moe(x.x, x.topk_ids, x.topk_weights, *weights, buffer, **keywords)
        return {"y": y, "expert_token_nums": counts}

    @classmethod
    def cells(cls, point: Any) -> dict[str, object]:
        """Options and sizes that the mode's chips lack give way. Otherwise few drawn cases would be legal."""
        cells, mode = dict(point), MODES[point["mode"]]
        if mode.is_mx:
            cells["masked"] = False
            cells["routing"] = point["routing"].replace("masked_rank", "uniform")
            multiples = {"hidden": 64 if mode.has_fp4 else 1}
        else:
            for name in ("uneven", "activation", "shared_experts", "combine_dtype"):
                cells[name] = cls.options[name][0]
            multiples = {"hidden": 512, "intermediate": 512}
        for name, multiple in multiples.items():
            if cells[name] >= cls.sizes[name].low:
                cells[name] = max(cells[name] // multiple, 1) * multiple
        cells["tuned"] &= cells["activation"] in OTHER_PARAMETERS
        cells["listed"] &= mode.weights.startswith("fp8")
        cells["top_k"] = min(point["top_k"], point["e"] * point["ranks"])
        return super().cells(cells)

    @classmethod
    def fitted(cls, point: Any, budget_bytes: float) -> Any:
        """Halves the size that is furthest above a small case's, again and again."""
        point = dict(point)
        while _rough_bytes(cls.cells(point)) > budget_bytes:
            halves = {
                name: max(-(-point[name] // (2 * size.multiple)) * size.multiple, size.low)
                for name, size in cls.sizes.items()
            }
            reducible = [name for name, half in halves.items() if half < point[name]]
            if not reducible:
                break
            largest = max(reducible, key=lambda name: point[name] / _SMALL_CASE[name])
            point[largest] = halves[largest]
        # So that it is legal on two ranks too.
        hosts = 1 if point["routing"] in ("idle_rank", "empty_experts") else 2
        return point | {"top_k": min(point["top_k"], hosts * point["e"])}


def _rough_bytes(cells: Any) -> float:
    """Of one rank's inputs and products, on the host."""
    m, e, top_k, hidden, inner, shared = itemgetter(*MegaMoe.sizes, "shared_experts")(cells)
    # Beside each weight lies a share of a scale.
    weights = (e + shared) * 3 * hidden * inner * (1.01 if MODES[cells["mode"]].is_integer else 2.07)
    return float(weights + 2 * m * hidden + 4 * m * (top_k + shared) * (hidden + inner))


def _quantised(ops: Any, rows: Any, dtype: str) -> Any:
    return rows if dtype == "bf16" else ops.fake_quantise(rows, dtype)


@lru_cache(maxsize=8)
def _choices(case: MegaMoe) -> tuple[Routing, list[int]]:
    """With how many of each rank's tokens are active. Those come first."""
    random = np.random.default_rng([case.seed or 0, case.routing_round, case.m])
    fewer = partial(random.integers, 1, endpoint=True)
    tokens = np.full(case.ranks, case.m)
    if case.uneven and case.m:
        tokens = np.where(np.arange(case.ranks) == case.routing_round % case.ranks, tokens, fewer(tokens))
    routing = case.route(tokens.tolist(), case.top_k, case.e * case.ranks, case.ranks)
    active: list[int] = np.array(fewer(tokens) if case.masked and case.m else tokens).tolist()
    # On one rank, that would leave nothing to check.
    if routing.masked_rank is not None and case.ranks > 1:
        active[routing.masked_rank] = 0
    return routing, active


@lru_cache(maxsize=8)
def _traffic(case: MegaMoe, rank: int) -> Traffic:
    routing, active = _choices(case)
    return Traffic([ids[:count] for ids, count in zip(routing.ids, active, strict=True)], case.e, rank)
