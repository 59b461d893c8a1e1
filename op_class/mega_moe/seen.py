"""Rows of MegaMoe from profiles and models."""

from collections.abc import Iterator
from math import prod

from mc2_harness.op_interface.seen_calls import CallReader, ModelStep, NoRow, Row, SeenCall
from op_class.mega_moe.modes import MODES
from op_class.mega_moe.operators import MegaMoe


def _read(call: SeenCall) -> Row:
    """The weights may be lists, so an input's place says little. Each is known by its shape and dtype."""
    tensors = [tensor for name in list(call.tensors) if (tensor := call.get(name))]
    x = next((each for each in tensors if each.dtype == "bf16" and len(each.shape) == 2), None)
    rest = tensors[tensors.index(x) + 1 :] if x else []
    if not x or len(rest) < 4 or rest[0].dtype != "int32" or rest[0].shape[:-1] != x.shape[:1]:
        raise NoRow("its inputs are not x in bf16, topk_ids, topk_weights and the weights")
    (tokens, hidden), (ids, topk_weights, first, *others) = x.shape, rest
    of_first_layer = 1 + next((place for place, each in enumerate(others) if each != first), 0)
    experts = prod(first.shape[:-2]) * of_first_layer
    mode = next((name for name, each in MODES.items() if each.weights == first.dtype), None)
    if not mode or hidden not in first.shape[-2:]:
        raise NoRow(f"its first weight is {first.dtype} {list(first.shape)}, which fits no mode")
    call.note(f"assumed the mode {mode}, swiglu, a uniform routing, no mask and no shared expert")
    sizes = {"m": tokens, "e": experts, "top_k": ids.shape[1], "hidden": hidden}
    options = {
        "intermediate": prod(first.shape[-2:]) // hidden // 2,
        "mode": mode,
        "topk_dtype": topk_weights.dtype,
    }
    return Row(MegaMoe, {"world_size": call.ranks(needed=True), **sizes, **options})


def model_rows(step: ModelStep) -> Iterator[tuple[str, Row]]:
    if experts := step.experts:
        sizes = {"m": -(-step.tokens // step.ep), "e": experts.routed // step.ep, "top_k": experts.top_k}
        widths = {"hidden": step.hidden, "intermediate": experts.intermediate}
        yield "experts", Row(MegaMoe, {"world_size": step.ep, **sizes, **widths})


READERS = [CallReader(("MegaMoe",), (), ("y", "expert_token_nums"), _read)]
