"""The formats in which MegaMoe computes, and how its kernel takes the weights in each."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

# The integer kernel holds sum * scale in fp16. With the probe's scales of 1 and 2 that would overflow, so
# the kernel gets this share of each drawn scale.
SCALE_SHARE = 0.25
_NZ = 29
_FP4_CODE = 296
_E4M3, _E5M2, _FP4 = "fp8_e4m3fn", "fp8_e5m2", "fp4_e2m1"
_DTYPES = {"int8": torch.int8, _E4M3: torch.float8_e4m3fn, _E5M2: torch.float8_e5m2, _FP4: _FP4_CODE}
# For each format of the way back: its combine_quant_mode.
COMBINE_MODES = {"bf16": 0, _E4M3: 4, _E5M2: 3}


class Mode(NamedTuple):
    tokens: str
    activations: str
    weights: str

    @property
    def is_integer(self) -> bool:
        return self.tokens == "int8"

    @property
    def is_mx(self) -> bool:
        return self.tokens.startswith("fp")

    @property
    def has_fp4(self) -> bool:
        return self.weights == _FP4

    @property
    def buffer_keywords(self) -> dict[str, object]:
        if self.tokens == "bf16":
            return {}
        return {
            "dispatch_quant_mode": 4 if self.is_mx else 2,
            "dispatch_quant_out_dtype": _DTYPES[self.tokens],
        }

    @property
    def call_keywords(self) -> dict[str, object]:
        return {"weight1_type": _FP4_CODE, "weight2_type": _FP4_CODE} if self.has_fp4 else {}


MODES = {
    "a16w16": Mode("bf16", "bf16", "bf16"),
    "mx_e4m3": Mode(_E4M3, _E4M3, _E4M3),
    "a8w8": Mode("int8", "int8", "int8"),
    "a8w4": Mode("int8", "int8", "int4"),
    "mx_e5m2": Mode(_E5M2, _E5M2, _E5M2),
    "mx_a8w4": Mode(_E4M3, _E4M3, _FP4),
    "mx_a4w4": Mode(_FP4, _E4M3, _FP4),
}


def integer_lists(mode: Mode, weight: Tensor, scale: Tensor, kernels: Any) -> dict[str, list[Tensor]]:
    """One layer's weights, scales and biases, with a tensor for each expert."""
    scale = scale.float() * SCALE_SHARE
    lists = {
        "weights": [kernels.npu_format_cast(each.clone(), _NZ) for each in weight],
        # An fp16 has no more bits than the cube unit reads, so the low 13 are 0 already.
        "weights_sf": list(scale.view(torch.int32).long()),
    }
    if mode.weights == "int4":
        lists["weights"] = [each.view(torch.int32) for each in lists["weights"]]
        packed = weight.cpu()
        sums = torch.stack([(packed << 4 >> 4).sum(-2), (packed >> 4).sum(-2)], -1).flatten(-2)
        lists["bias"] = list((8 * sums * scale.cpu()).to(weight.device))
    return lists


def mx_lists(
    mode: Mode, rows: str, weight: Tensor, scale: Tensor, kernels: Any, listed: bool
) -> dict[str, list[Tensor]]:
    """One layer's weights and scales. `rows` is the format of what they multiply."""
    stored = weight.mT
    if mode.has_fp4:
        beside_fp8 = {"customize_dtype": _DTYPES[_E4M3], "input_dtype": _FP4_CODE} if rows != _FP4 else {}
        stored = kernels.npu_format_cast(stored.clone(), _NZ, **beside_fp8)
    return {"weights": list(stored) if listed else [stored], "weights_sf": list(scale) if listed else [scale]}
