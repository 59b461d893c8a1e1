"""The mixture-of-experts layers of open models."""

from collections.abc import Iterator
from typing import NamedTuple

from op_class.parts.model_layers import DECODE_TOKENS, PREFILL_TOKENS, RANKS


class ExpertLayer(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    has_shared_expert: bool = False


_LAYERS = {
    "qwen235b": ExpertLayer(128, 8, 4096, 1536),
    "dsv3": ExpertLayer(256, 8, 7168, 2048, has_shared_expert=True),
    "mixtral": ExpertLayer(8, 2, 4096, 14336),
}


def expert_layers() -> Iterator[tuple[str, ExpertLayer, int]]:
    """A label, a layer, and the tokens that each rank holds in a step."""
    for model, layer in _LAYERS.items():
        for stage, tokens in (("decode", DECODE_TOKENS), ("prefill", PREFILL_TOKENS)):
            yield f"{model}_{stage}", layer, tokens // RANKS
