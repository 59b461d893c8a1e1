"""What the cpu kernels of dispatch and combine share: the checks of their attributes, and one exchange."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2_harness.devices.cpu_kernels import checks, tiling
from mc2_harness.tensors.formats import INT32


@dataclass(frozen=True)
class Domain:
    """The EP group of one call."""

    group: ProcessGroup
    experts: int
    shared: int
    """How many shared experts have ranks of their own."""
    shared_ranks: int
    largest_batch: int
    top_k: int

    @classmethod
    def checked(
        cls,
        ids: Tensor,
        mask: Tensor | None,
        hidden: int,
        place: tuple[str, int, int, int],
        shared: tuple[int, int],
        global_bs: int,
        special: int,
        unused: Sequence[object],
    ) -> "Domain":
        """`unused` holds the reserved arguments, and the size of the TP group less one."""
        (hcom, ranks, rank, experts), (shared_experts, shared_ranks) = place, shared
        group = checks.communicator(hcom, ranks)
        checks.require(rank == group.rank(), f"ep_rank_id is {rank} on rank {group.rank()}")
        checks.require(
            all(each is None or (isinstance(each, int) and each <= 0) for each in unused),
            "the TP domain and the reserved arguments are not supported",
        )
        checks.dimensions("expert_ids", ids, 2)
        checks.typed("expert_ids", ids, (INT32,))
        tokens, top_k = ids.shape
        checks.require(0 <= shared_ranks < ranks, f"shared_expert_rank_num must be less than {ranks}")
        checks.require(
            shared_experts > 0 and shared_ranks % shared_experts == 0
            if shared_ranks
            else shared_experts in (0, 1),
            f"{shared_ranks} ranks cannot hold {shared_experts} shared experts",
        )
        checks.require(experts > 0, "moe_expert_num must be positive")
        checks.divides("moe_expert_num", experts, ranks - shared_ranks)
        checks.require(
            0 < top_k <= experts + special, f"K must be 1 to the {experts + special} ids, not {top_k}"
        )
        checks.require(tokens > 0, "BS must be positive")
        largest = checks.divides("global_bs", global_bs, ranks) if global_bs else tokens
        checks.require(tokens <= largest, f"global_bs ({global_bs}) is too small for {tokens} tokens")
        if mask is not None:
            checks.require(mask.dtype == torch.bool, f"x_active_mask must be bool, not {mask.dtype}")
            checks.shaped("x_active_mask", mask, (tokens,), (tokens, top_k))
        checks.documented_range("BS", largest, 1, 512)
        checks.documented_range("K", top_k, 1, 16)
        checks.documented_range("H", hidden, 32, 10240)
        checks.documented_range("moe_expert_num", experts, 1, 1024)
        checks.documented_range("shared_expert_num", shared_experts, 0, 4)
        return cls(group, experts, shared_experts if shared_ranks else 0, shared_ranks, largest, top_k)

    @property
    def experts_per_rank(self) -> int:
        return self.experts // (self.group.size() - self.shared_ranks)

    @property
    def local_experts(self) -> int:
        return 1 if self.group.rank() < self.shared_ranks else self.experts_per_rank

    @property
    def capacity(self) -> int:
        if self.group.rank() < self.shared_ranks:
            return self.largest_batch * tiling.ceil_div(self.group.size(), self.shared_ranks // self.shared)
        return self.largest_batch * self.group.size() * min(self.experts_per_rank, self.top_k)

    def exchange(self, targets: Tensor, columns: Sequence[Tensor]) -> list[Tensor]:
        """Sends row i of every column to rank targets[i], all in one message."""
        sent = targets.bincount(minlength=self.group.size())
        expected = tiling.start_exchange(sent, self.group).wait()
        parts = [_as_bytes(each) for each in columns]
        packed = torch.cat(parts, 1)[targets.argsort(stable=True)]
        received = tiling.start_uneven_exchange(packed, sent.tolist(), expected.tolist(), self.group).wait()
        pieces = received.split([part.shape[1] for part in parts], 1)
        arrived = [like.new_empty(len(received), *like.shape[1:]) for like in columns]
        for column, piece in zip(arrived, pieces, strict=True):
            _as_bytes(column).copy_(piece)
        return arrived


def active_pairs(ids: Tensor, mask: Tensor | None) -> Tensor:
    return torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.view(len(ids), -1).expand_as(ids)


def _as_bytes(rows: Tensor) -> Tensor:
    width = rows.shape[1:].numel()
    flat = rows.contiguous().as_strided((rows.numel(),), (1,))
    return flat.view(torch.uint8).view(len(rows), width * rows.element_size())
