"""The layers of a model, from its Hugging Face config.json."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mc2_harness.errors import InputError
from mc2_harness.op_interface.call_readers import seen_modules
from mc2_harness.op_interface.seen_calls import ModelExperts, ModelStep, NoRow, plain_dtype
from mc2_harness.tools.importers.imported import Imported, checked

ABOUT = "a model's file shows no values, so the cases draw their own data"
STAGES = ("decode", "prefill")
# Our name for a size, and what the files of different models call it.
_KEYS = {
    "hidden": ("hidden_size", "n_embd", "d_model"),
    "heads": ("num_attention_heads", "n_head", "n_heads"),
    "kv_heads": ("num_key_value_heads", "multi_query_group_num", "num_kv_heads", "kv_n_heads"),
    "head": ("head_dim", "kv_channels"),
    "mlp": ("intermediate_size", "ffn_hidden_size", "n_inner", "ffn_dim"),
    "experts": ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"),
    "top_k": ("num_experts_per_tok", "experts_per_token", "moe_topk", "moe_top_k", "moe_k", "top_k_experts"),
    "expert_mlp": ("moe_intermediate_size", "expert_ffn_hidden_size"),
    "shared": ("n_shared_experts", "num_shared_experts", "num_shared_expert", "moe_num_shared_experts"),
}
_NESTED = ("text_config", "llm_config", "language_config", "attn_config", "ffn_config")
_ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "activation_function", "activation")
_UNGATED_ACTIVATION = re.compile(r"(gelu|relu)\w*")
_UNGATED_MODEL = re.compile("falcon$|bloom|gpt2|gptj|gpt_neo|bigcode|mpt|opt$")

Layers = dict[str, tuple[int, int]]


class _Config:
    def __init__(self, path: Path, content: Mapping[str, Any]) -> None:
        self.path, self.values = path, dict(content)
        for key in _NESTED:
            self.values |= content[key] if isinstance(content.get(key), Mapping) else {}

    def size(self, name: str, default: int | None = 0) -> int:
        """With a default of None, the file must have it."""
        keys = _KEYS.get(name, (name,))
        for key in (key for key in keys if self.values.get(key) is not None):
            # Some models give a list, with one value for each layer.
            value = (
                next(iter(self.values[key]), 0) if isinstance(self.values[key], list) else self.values[key]
            )
            if type(value) is not int or value < 0:
                raise InputError(f"{self.path}, {key}: found {value!r}, expected a whole number")
            if value:
                return value
        if default is None:
            raise InputError(f"{self.path} has no {keys[0]}: expected a model's config.json")
        return default


def model_layers(
    path: Path, content: Mapping[str, Any], tp: int, ep: int, tokens: Sequence[int]
) -> Iterator[Imported]:
    config = _Config(path, content)
    hidden, heads = config.size("hidden", None), config.size("heads", None)
    if max(tp, ep) < 2:
        raise InputError(f"{path}: a model needs --world_size, --tp or --ep, with 2 or more ranks")
    dtype, notes = plain_dtype(str(config.values.get("dtype") or config.values.get("torch_dtype"))), []
    if dtype not in ("fp16", "bf16"):
        dtype, notes = "bf16", ["assumed bf16"]
    if config.values.get("quantization_config"):
        notes.append(f"dropped the quantization_config: the weights are {dtype}")
    remarks: dict[str, list[str]] = {}
    rows: Layers = {}
    columns: Layers = {}
    if tp > 1 and heads % tp:
        yield Imported("attention", None, [f"{heads} heads do not divide among {tp} ranks"])
    elif tp > 1 and (kv_heads := config.size("kv_heads", heads)) % tp and tp % kv_heads:
        yield Imported("attention", None, [f"{kv_heads} KV heads do not divide among {tp} ranks"])
    elif tp > 1:
        rows, columns = _attention(config, hidden, heads // tp, tp)
    experts = _experts(config)
    if config.size("zero_expert_num"):
        remarks["experts"] = ["dropped the zero experts"]
    for name, width in _dense_widths(config, hidden, experts).items() if tp > 1 else ():
        if width % tp:
            yield Imported(name, None, [f"its width of {width} does not divide among {tp} ranks"])
            continue
        is_gated = _is_gated(config)
        remarks[f"{name}_up"] = [f"assumed an MLP with {'a' if is_gated else 'no'} gate"]
        rows[f"{name}_down"], columns[f"{name}_up"] = (
            (width // tp, hidden),
            (hidden, (1 + is_gated) * width // tp),
        )
    if experts and (ep < 2 or experts.routed % ep):
        reason = (
            f"{experts.routed} experts do not divide among {ep} ranks"
            if ep > 1
            else "it needs an --ep of 2 or more"
        )
        yield Imported("experts", None, [reason])
        experts = None
    for stage, count in zip(STAGES, tokens, strict=True):
        step = ModelStep(count, dtype, hidden, tp, ep, rows, columns, experts)
        for module in seen_modules():
            for layer, row in getattr(module, "model_rows", lambda _: ())(step):
                kind, ranks = ("ep", ep) if layer.startswith("experts") else ("tp", tp)
                label, assumed = f"{layer}_{stage}_{kind}{ranks}", [f"assumed {count} token(s) in a step"]
                assumed += ["assumed a random routing"] * (kind == "ep") + remarks.get(layer, [])
                if count % ranks:
                    assumed.append(f"where the ranks share the tokens, each has {-(-count // ranks)}")
                try:
                    checked(row)
                    yield Imported(label, row, [*assumed, *notes])
                except NoRow as reason:
                    yield Imported(label, None, [str(reason)])


def _attention(config: _Config, hidden: int, own_heads: int, tp: int) -> tuple[Layers, Layers]:
    if latent := config.size("kv_lora_rank"):
        plain, value = config.size("qk_nope_head_dim", None), config.size("v_head_dim", None)
        query = config.size("q_lora_rank", hidden), own_heads * (plain + config.size("qk_rope_head_dim"))
        return {"attn_out": (own_heads * value, hidden)}, {
            "q": query,
            "kv": (latent, own_heads * (plain + value)),
        }
    head = config.size("head", hidden // (own_heads * tp))
    # With fewer KV heads than ranks, several ranks hold a copy of one.
    kv_heads = -(-config.size("kv_heads", 1 if config.values.get("multi_query") else own_heads * tp) // tp)
    return {"attn_out": (own_heads * head, hidden)}, {"qkv": (hidden, (own_heads + 2 * kv_heads) * head)}


def _experts(config: _Config) -> ModelExperts | None:
    if (count := config.size("experts")) < 2:
        return None
    width, shared = config.size("expert_mlp") or config.size("mlp", None), config.size("shared")
    shared = shared or int("llama4" in str(config.values.get("model_type")))
    shared_width = config.size("shared_expert_intermediate_size", shared * width)
    return ModelExperts(count, config.size("top_k", None), width, shared or bool(shared_width), shared_width)


def _dense_widths(config: _Config, hidden: int, experts: ModelExperts | None) -> dict[str, int]:
    if not experts:
        # The first Qwen counts the gate and the up projection together.
        return {"mlp": config.size("mlp", 4 * hidden) // (1 + (config.values.get("model_type") == "qwen"))}
    values = config.values
    # Beside the experts' own width, the other is a dense layer's. Some files give it and have no such layer.
    has_none = values.get("first_k_dense_replace") == 0 or (
        values.get("decoder_sparse_step") == 1 and not values.get("mlp_only_layers")
    )
    has_dense = (config.size("expert_mlp") and not has_none) or config.size("interleave_moe_layer_step") > 1
    width = config.size("intermediate_size_mlp") or config.size("mlp")
    return {"mlp": width} if has_dense and width else {}


def _is_gated(config: _Config) -> bool:
    model = str(config.values.get("model_type"))
    activation = next(filter(None, map(config.values.get, _ACTIVATION_KEYS)), "")
    return "gemma" in model or not (
        _UNGATED_ACTIVATION.fullmatch(str(activation)) or _UNGATED_MODEL.search(model)
    )
