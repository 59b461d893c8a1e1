"""Two tensor-parallel MLP layers, whose step is captured. They run on the host.

torchrun --standalone --nproc_per_node=2 -- examples/tensor_parallel/model.py step
mc2-test replay step --kernels examples/tensor_parallel/kernels.py
"""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from kernels import npu_all_gather_base_mm, npu_mm_reduce_scatter_base
from torch import Tensor, nn

import mc2_harness

TOKENS, HIDDEN, INTERMEDIATE = 16, 256, 1024
COMMUNICATOR = "tp"


class Mlp(nn.Module):
    """Each rank holds some of the tokens, and a slice of both weights."""

    def __init__(self, ranks: int) -> None:
        super().__init__()
        self.ranks = ranks
        self.up = nn.Linear(HIDDEN, 2 * INTERMEDIATE // ranks, bias=False)
        self.down = nn.Linear(INTERMEDIATE // ranks, HIDDEN, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
        both, _ = npu_all_gather_base_mm(normed, self.up.weight.t(), COMMUNICATOR, self.ranks)
        gate, up = both.chunk(2, dim=-1)
        return x + npu_mm_reduce_scatter_base(
            F.silu(gate) * up, self.down.weight.t(), COMMUNICATOR, self.ranks
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="where the capture goes")
    folder = parser.parse_args().folder
    dist.init_process_group("gloo")
    ranks = dist.get_world_size()
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(Mlp(ranks), Mlp(ranks)).bfloat16().requires_grad_(False)
    # As in trained models, a few channels of one layer have activations in the thousands.
    model[1].up.weight[:: INTERMEDIATE // ranks // 2] *= 100
    tokens = torch.randn(TOKENS // ranks, HIDDEN).bfloat16()

    with mc2_harness.capture(folder):
        model(tokens)

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
