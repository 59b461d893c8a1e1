"""MegaMoe's declared cases, and CANN's limits."""

from collections.abc import Iterator

from mc2_harness import Example
from mc2_harness.op_interface.limits import Limit
from op_class.mega_moe.modes import MODES

OLDER_CHIPS, MX_CHIPS = ("910B", "910C"), ("910D",)

LIMITS = (
    Limit("the mode is a16w16, a8w8 or a8w4", lambda case: not case.formats.is_mx, OLDER_CHIPS),
    Limit("HIDDEN is a multiple of 512", lambda case: case.hidden % 512 == 0, OLDER_CHIPS),
    Limit(
        "INTERMEDIATE is a multiple of 512, and 3072 at most",
        lambda case: case.intermediate % 512 == 0 and case.intermediate <= 3072,
        OLDER_CHIPS,
    ),
    Limit("TOP_K is 16 at most", lambda case: case.top_k <= 16, OLDER_CHIPS),
    Limit(
        "there are 1024 experts at most, and 128 on a rank",
        lambda case: case.e * case.ranks <= 1024 and case.e <= 128,
        OLDER_CHIPS,
    ),
    Limit("all ranks have the same number of tokens", lambda case: not case.uneven, OLDER_CHIPS),
    Limit("the activation is swiglu", lambda case: case.activation == "swiglu", OLDER_CHIPS),
    Limit("combine is not quantised", lambda case: case.combine_dtype == "bf16", OLDER_CHIPS),
    Limit("there is no shared expert", lambda case: not case.shared_experts, OLDER_CHIPS),
    Limit("the mode is an MX mode", lambda case: case.formats.is_mx, MX_CHIPS),
    Limit("there are 2048 experts at most", lambda case: case.e * case.ranks <= 2048, MX_CHIPS),
    Limit("there is no mask", lambda case: not case.has_mask, MX_CHIPS),
    Limit(
        "with fp4, HIDDEN is a multiple of 64",
        lambda case: not case.formats.has_fp4 or case.hidden % 64 == 0,
        MX_CHIPS,
    ),
)

_SMALL = {"m": 19, "e": 2, "top_k": 2}
_OLDER = _SMALL | {"intermediate": 512}
_MX = _SMALL | {"mode": "mx_e4m3"}

EXAMPLES = (
    *(Example(name, (_SMALL if mode.is_mx else _OLDER) | {"mode": name}) for name, mode in MODES.items()),
    Example("top_8", _OLDER | {"mode": "a8w8", "e": 4, "top_k": 8, "m": 9}),
    Example("top_8", _MX | {"e": 4, "top_k": 8, "m": 9}),
    *(Example("129_tokens", small | {"m": 129, "e": 1, "top_k": 1}) for small in (_OLDER, _MX)),
    Example("room_to_spare", _OLDER, {"max_tokens": 64}),
    Example("room_to_spare", _MX | {"hidden": 1056, "intermediate": 384}, {"max_tokens": 64}),
)

ILLEGAL = tuple(
    Example(label, small, cells)
    for small in (_OLDER, _MX)
    for label, cells in (
        ("hidden_512", {"hidden": 512}),
        ("intermediate_128", {"intermediate": 128}),
        ("top_k_33", {"e": 17, "top_k": 33, "m": 1}),
        ("too_many_tokens", {"max_tokens": 18}),
    )
)

# Hidden size, experts, intermediate size, shared experts, and the tokens of one of 32 ranks at decode.
_MODELS = {
    "dsv3": (7168, 256, 2048, 1, 56),
    "qwen235b": (4096, 128, 1536, 0, 32),
    "kimi_k2": (7168, 384, 2048, 1, 192),
}


def models() -> Iterator[Example]:
    for mode in ("a8w8", "mx_e4m3"):
        for model, (hidden, experts, intermediate, shared, decoded) in _MODELS.items():
            for stage, ranks, tokens in (("decode", 32, decoded), ("prefill", 16, 2048)):
                sizes = {"m": tokens, "e": experts // ranks, "top_k": 8, "hidden": hidden}
                options = {"mode": mode, "shared_experts": shared}
                yield Example(
                    f"{model}_{stage}", {"ranks": ranks, "intermediate": intermediate, **sizes, **options}
                )
