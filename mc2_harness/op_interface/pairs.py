"""What an operator with experts tells of its routing. A pair is one token with one expert that it chose."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Pairs(NamedTuple):
    """Of one rank, in one round."""

    ids: str
    """The input that holds each token's experts, [tokens, top_k]."""
    weights: str = ""
    """If the first output has a row for each token: the input that weighs each pair's result in it."""
    arrivals: Sequence[Sequence[int]] | None = None
    """If it has a row for each pair that arrives: each row's source rank, token and expert."""
    sorted_by: str = ""
    """If a kernel may order an expert's rows freely: the output that ascends in the golden's order."""

    def in_order(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Takes outputs that have a row for each arrival, and gives them in the golden's order."""
        key = outputs.get(self.sorted_by)
        if key is None or not self.arrivals or key.shape != (len(self.arrivals),):
            return outputs
        order = torch.from_numpy(np.lexsort((key.double().numpy(), np.asarray(self.arrivals)[:, 2])))
        return {name: each[order] for name, each in outputs.items()}
