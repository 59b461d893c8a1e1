"""Per-rank matmul shapes of open models, split over 8 ranks."""

from collections.abc import Mapping

from mc2_harness import Example

RANKS = 8
DECODE_TOKENS = 96
PREFILL_TOKENS = 4096

# K and N of the layers that sum over ranks: attention out, and MLP down.
ROW_PARALLEL = {
    "llama70b_attn": (1024, 8192),
    "llama70b_mlp": (3584, 8192),
    "qwen72b_mlp": (3696, 8192),
    "qwen32b_attn": (1024, 5120),
    "qwen32b_mlp": (3200, 5120),
    "dsv3_attn": (2048, 7168),
    "dsv3_mlp": (2304, 7168),
    "mixtral_attn": (512, 4096),
}
# K and N of the layers that gather their rows: QKV, and gate with up.
COLUMN_PARALLEL = {
    "llama70b_qkv": (8192, 1280),
    "llama70b_mlp": (8192, 7168),
    "qwen72b_mlp": (8192, 7392),
    "qwen32b_qkv": (5120, 1280),
    "qwen32b_mlp": (5120, 6400),
    "dsv3_q": (1536, 3072),
    "dsv3_mlp": (7168, 4608),
    "mixtral_qkv": (4096, 768),
}


def row_parallel(suffix: str = "", **options: object) -> tuple[Example, ...]:
    return _examples(ROW_PARALLEL, 1, suffix, options)


def column_parallel(suffix: str = "", **options: object) -> tuple[Example, ...]:
    return _examples(COLUMN_PARALLEL, RANKS, suffix, options)


def decoding(examples: tuple[Example, ...]) -> tuple[Example, ...]:
    return tuple(example for example in examples if "_decode" in example.label)


def _examples(
    layers: Mapping[str, tuple[int, int]], parts: int, suffix: str, options: Mapping[str, object]
) -> tuple[Example, ...]:
    return tuple(
        Example(f"{layer}_{stage}{suffix}", {"ranks": RANKS, "m": tokens // parts, "k": k, "n": n, **options})
        for layer, (k, n) in layers.items()
        for stage, tokens in (("decode", DECODE_TOKENS), ("prefill", PREFILL_TOKENS))
    )
