"""The gated activations between an expert's two matmuls."""

from collections.abc import Mapping

import torch
from torch import Tensor

ACTIVATIONS = ("swiglu", "swiglustep", "swigluoai", "situglu")
# Unlike the defaults, and unlike each other, so that a kernel which ignores or confuses them fails.
OTHER_PARAMETERS = {"swigluoai": {"alpha": 0.5, "beta": 2.0}, "situglu": {"beta": 3.0, "linear_beta": 2.0}}


def activate(h: Tensor, name: str, clamp: float, parameters: Mapping[str, float]) -> Tensor:
    """The first half of h's columns gates the second."""
    gate, up = h[:, : h.shape[1] // 2], h[:, h.shape[1] // 2 :]
    beta, limit = parameters.get("beta", 1.0), clamp or torch.inf
    if name == "situglu":
        if bound := parameters.get("linear_beta"):
            up = bound * (up / bound).tanh()
        return beta * (gate / beta).tanh() * gate.sigmoid() * up
    up = up.clamp(-limit, limit)
    if name == "swiglustep":
        return (gate * gate.sigmoid()).clamp(-torch.inf, limit) * up
    gate = gate.clamp(-torch.inf, limit)
    if name == "swigluoai":
        return gate * (parameters.get("alpha", 1.702) * gate).sigmoid() * (up + beta)
    return gate * gate.sigmoid() * up
