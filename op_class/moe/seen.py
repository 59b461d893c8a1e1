"""Rows of dispatch and combine from profiles, ATK's cases, captures and models."""

from collections.abc import Iterator, Mapping
from math import prod

from mc2_harness.op_interface.seen_calls import (
    CallReader,
    ModelStep,
    NoRow,
    Row,
    SeenCall,
    SeenTensor,
    plain_dtype,
)
from op_class.common import HALF
from op_class.moe.base import SPECIAL_KINDS
from op_class.moe.captured import ROUTING, rerouted, with_captured_results
from op_class.moe.combine import Combine, CombineAddRmsNorm
from op_class.moe.dispatch import Dispatch
from op_class.moe.quantising import MX, NONE, PER_GROUP, PER_TOKEN, QUANTS, RARE_QUANTS, STATIC, Quant
from op_class.parts.seen_products import Cells, apply_test_options

_DISPATCH_INPUTS = "x expert_ids scales x_active_mask expert_scales elastic_info performance_info"
_DISPATCH_OUTPUTS = "expand_x dynamic_scales assist expert_token_nums ep_counts tp_counts expand_scales"
_COMBINE_INPUTS = "expand_x expert_ids assist ep_counts expert_scales"
_COMBINE_OPTIONS = (
    "tp_counts x_active_mask activation_scale weight_scale group_list expand_scales shared_expert_x "
    "elastic_info ori_x const_expert_alpha_1 const_expert_alpha_2 const_expert_v performance_info"
)
_COMBINE_NAMES = {
    "assist_info_for_combine": "assist",
    "expand_idx": "assist",
    "ep_send_counts": "ep_counts",
    "tp_send_counts": "tp_counts",
}
_RANKS_OF_A_SERVER = 8


def _layout(call: SeenCall, shown: Mapping[str, SeenTensor], tokens: int, top_k: int) -> Cells:
    """The ranks and the experts. `shown` has the tensors that lie between dispatch and combine."""
    if experts := call.setting("moe_expert_num"):
        ranks = call.ranks(needed=True) or 1
        shared_ranks = call.setting("shared_expert_rank_num", 0)
        cells: Cells = {"world_size": ranks, "local_experts": experts // max(ranks - shared_ranks, 1)}
        if shared_ranks:
            cells |= {
                "shared_expert_rank_num": shared_ranks,
                "shared_expert_num": call.setting("shared_expert_num", 1),
            }
        return cells
    if not {"expand_x", "ep_counts"} <= shown.keys():
        raise NoRow("the file does not show its number of experts")
    rows, counts = shown["expand_x"].shape[0], prod(shown["ep_counts"].shape)
    fitting = [
        (ranks, local)
        for ranks, local in _layouts(rows, counts, top_k)
        if rows // (ranks * min(local, top_k)) >= tokens
        and (local,) == getattr(shown.get("expert_token_nums"), "shape", (local,))
    ]
    # A dispatch shows more than its combine. With no global_bs, the buffer is exactly full.
    exact = [(ranks, local) for ranks, local in fitting if rows == tokens * ranks * min(local, top_k)]
    known = [each for each in fitting if each == call.earlier.get((rows, counts))]
    asked = [each for each in fitting if each[0] == call.given_ranks]
    only = [layouts[0] for layouts in (known, exact, asked, fitting) if len(layouts) == 1]
    if not only:
        hint = (
            f"give --world_size, such as {(exact or fitting)[0][0]}"
            if fitting
            else "it may hold a shared expert"
        )
        raise NoRow(f"its {rows} rows and {counts} counts do not show its ranks and experts: {hint}")
    ranks, local = call.earlier[rows, counts] = only[0]
    call.ranks(ranks if len(exact) == 1 or known or not asked else None)
    if (ranks, local) not in exact:
        call.note("dropped global_bs: all ranks get as many tokens as this one")
    call.note("assumed no ranks for shared experts")
    return {"world_size": ranks, "local_experts": local}


def _layouts(rows: int, counts: int, top_k: int) -> Iterator[tuple[int, int]]:
    """The ranks and local experts that give so many rows and counts. On 910B, each pair adds counts too."""
    for ranks in range(2, 1025):
        servers = -(-ranks // _RANKS_OF_A_SERVER)
        for local in range(1, min(counts // ranks, 1024) + 1):
            all_tokens, rest = divmod(rows, min(local, top_k))
            if (
                not rest
                and all_tokens % ranks == 0
                and counts - ranks * local in (0, 2 * all_tokens * top_k * servers)
            ):
                yield ranks, local


def _cells(call: SeenCall, x: SeenTensor, shown: Mapping[str, SeenTensor]) -> Cells:
    ids, mask = call.need("expert_ids", 2), call.get("x_active_mask")
    if mask and (mask.dtype != "bool" or mask.shape not in (ids.shape, ids.shape[:1])):
        raise NoRow(f"x_active_mask is {mask.dtype} {list(mask.shape)}, expected bool {list(ids.shape)}")
    call.drop("elastic_info", "a test case always uses all ranks")
    call.drop("performance_info", "it is not tested", changes_result=False)
    special = [kind for kind in SPECIAL_KINDS if call.setting(f"{kind}_expert_num")]
    if not call.is_captured:
        call.note("assumed a uniform routing" + (" and a random mask" if mask else ""))
    if x.range:
        call.note(f"dropped the range of x, {x.range}: the operator draws its own")
    return {
        **_layout(call, shown, *ids.shape),
        "bs": ids.shape[0],
        "h": x.shape[1],
        "k": ids.shape[1],
        "dtype": x.dtype if x.dtype in HALF else "bf16",
        "comm_alg": call.setting("comm_alg", "default", matters=True) or "default",
        "batches": ("masked_tokens", "masked_pairs")[len(mask.shape) - 1] if mask else "equal",
        "special": "all" if len(special) > 1 else special[0] if special else "none",
    }


def _quant(call: SeenCall, x: SeenTensor) -> str:
    scales, sent, dynamic = (
        call.get("scales"),
        call.outputs.get("expand_x"),
        call.outputs.get("dynamic_scales"),
    )
    if x.dtype not in HALF:
        kind = "mx" if scales and scales.dtype == "fp8_e8m0" else "token" if x.dtype == "int32" else "group"
        form = Quant(NONE, x.dtype, kind)
    else:
        mode = NONE if not sent or sent.dtype in HALF else PER_TOKEN
        if mode and dynamic and len(dynamic.shape) > 1:
            mode = MX if dynamic.dtype == "fp8_e8m0" else PER_GROUP
        kind = (
            ""
            if not scales
            else "expert"
            if len(scales.shape) > 1
            else "one"
            if scales.shape == (1,)
            else "channel"
        )
        mode = call.setting(
            "quant_mode", STATIC if kind in ("one", "channel") else mode, matters=kind == "expert"
        )
        if scales and (scales.dtype != "fp32" or (kind != "one" and scales.shape[-1] != x.shape[1])):
            raise NoRow(f"scales is {scales.dtype} {list(scales.shape)}, which does not fit x")
        dtype = sent.dtype if sent else plain_dtype(call.setting("y_dtype", "int8"))
        form = Quant(mode, dtype if mode else "", kind)
    for name, each in (QUANTS | RARE_QUANTS).items():
        if each == form:
            return name
    raise NoRow(
        f"quant_mode {form.mode} with {form.dtype or x.dtype} and {form.scales or 'no'} scales is not tested"
    )


def _read_dispatch(call: SeenCall) -> Row:
    x = call.need("x", 2)
    cells = _cells(call, x, call.outputs) | {"quant": _quant(call, x)}
    call.drop("expert_scales", "the case has weights of its own", changes_result=False)
    return Row(Dispatch, cells | {"expert_token_nums_type": call.setting("expert_token_nums_type", 1, True)})


def _read_combine(call: SeenCall) -> Row:
    x = call.get("x") or call.need("expand_x", 2)
    cells = _cells(call, x, call.tensors)
    # The case's own dispatch gives these.
    for name in (*_COMBINE_INPUTS.split(), "tp_counts", "expand_scales"):
        call.get(name)
    if shared := call.get("shared_expert_x"):
        if shared.shape[-1:] != x.shape[-1:]:
            raise NoRow(f"shared_expert_x is {list(shared.shape)}, which does not fit expand_x")
        cells["shared"] = "local_3d" if len(shared.shape) == 3 else "local"
    constants = [call.get(f"const_expert_{name}") for name in ("alpha_1", "alpha_2", "v")]
    if call.get("ori_x"):
        cells["special"] = "const" if any(constants) else "copy"
        if not call.is_captured:
            call.note(f"assumed two {cells['special']} experts")
    cells["quant_mode"] = call.setting("quant_mode", 0)
    if "norm" in call.name.lower():
        call.need("residual_x", 2, 3), call.need("gamma", 1)
        return Row(CombineAddRmsNorm, cells | {"norm_eps": call.setting("norm_eps")})
    return Row(Combine, cells | {"comm_quant_mode": call.setting("comm_quant_mode", 0, matters=True)})


def _from_atk(call: SeenCall) -> None:
    """The executors make the ids, and give each rank one expert."""
    x, ranks = call.need("x", 2), call.ranks(needed=True) or 1
    is_smooth = not apply_test_options(call)["no_smoothing"] and call.setting("quant_mode")
    if not call.get("expert_ids"):
        call.put("expert_ids", SeenTensor((x.shape[0], call.setting("topk", 1)), "int32"))
    call.settle(moe_expert_num=call.setting("moe_expert_num", ranks))
    if is_smooth and "dispatch" in call.name.lower() and call.setting("comm_alg") != "hierarchy":
        call.put("scales", SeenTensor((ranks, x.shape[1]), "fp32"))
    elif is_smooth:
        call.note("dropped the smoothing scales")


def model_rows(step: ModelStep) -> Iterator[tuple[str, Row]]:
    """Larger steps take the all-to-all-v operators."""
    own = -(-step.tokens // step.ep)
    if (experts := step.experts) and own <= Dispatch.sizes["bs"].high:
        sizes = {"bs": own, "h": step.hidden, "local_experts": experts.routed // step.ep, "k": experts.top_k}
        cells: Cells = {"world_size": step.ep, **sizes, "dtype": step.dtype}
        yield "experts", Row(Dispatch, cells)
        yield "experts", Row(Combine, cells | {"shared": "local" if experts.shared else "none"})


READERS = [
    CallReader(
        ("MoeDistributeDispatch",),
        tuple(_DISPATCH_INPUTS.split()),
        tuple(_DISPATCH_OUTPUTS.split()),
        _read_dispatch,
        {Dispatch.entry: {}},
        _from_atk,
        ROUTING,
        rerouted,
    ),
    CallReader(
        ("MoeDistributeCombine",),
        tuple(f"{_COMBINE_INPUTS} {_COMBINE_OPTIONS}".split()),
        ("y",),
        _read_combine,
        {Combine.entry: _COMBINE_NAMES},
        _from_atk,
        (*ROUTING, "expert_scales"),
        with_captured_results,
    ),
    CallReader(
        ("MoeDistributeCombineAddRmsNorm",),
        tuple(f"{_COMBINE_INPUTS} residual_x gamma {_COMBINE_OPTIONS}".split()),
        ("y", "rstd", "x"),
        _read_combine,
        {CombineAddRmsNorm.entry: _COMBINE_NAMES},
        _from_atk,
        (*ROUTING, "expert_scales"),
        with_captured_results,
    ),
]
