"""Another dispatch and combine than the cpu device's, with their own opaque outputs, and faults."""

import torch
import torch.distributed as dist

from mc2_harness import process_group


def _gathered(tensor, hcom):
    group = process_group(hcom)
    sent = tensor.contiguous().view(torch.uint8)  # Old releases of gloo have no bf16.
    parts = [torch.empty_like(sent) for _ in range(group.size())]
    dist.all_gather(parts, sent, group)
    return torch.stack(parts).view(tensor.dtype)


class Kernels:
    """Of one rank. They take the plain modes, per-token int8 and hierarchy."""

    def __init__(self, fault=None):
        self.fault, self.halves = fault, {"dispatch": [], "combine": []}
        self.first = {}

    def _window(self, kernel, rows):
        """The fault leaves the first row as the call before the last wrote it."""
        earlier = self.halves[kernel]
        earlier.append(rows.clone())
        if self.fault == f"stale_{kernel}" and len(earlier) > 2:
            rows[0] = earlier[-3][0]
        return rows

    def npu_moe_distribute_dispatch_v2(
        self, x, ids, hcom, ranks, rank, experts, quant_mode=0, expert_scales=None, comm_alg=""
    ):
        local, (tokens, top_k) = experts // ranks, ids.shape
        chosen = _gathered(ids, hcom).flatten()
        if self.fault == "first_ids":
            chosen = self.first.setdefault("ids", chosen)
        if self.fault == "swapped_experts":
            chosen = torch.where(chosen < 2, 1 - chosen, chosen)
        pairs = (chosen // local == rank).nonzero().flatten()
        pairs = pairs.flip(0) if comm_alg or self.fault == "reversed" else pairs
        pairs = pairs[chosen[pairs].argsort(stable=True)]
        counts = (chosen[pairs] % local).bincount(minlength=local)
        rows, capacity = _gathered(x, hcom).flatten(0, 1)[pairs // top_k], ranks * tokens * min(local, top_k)
        scales = rows.float().abs().amax(1) / 127
        if quant_mode:
            codes = (rows / scales[:, None]).half()
            rows = (codes.trunc() if self.fault == "truncated" else codes.round()).to(torch.int8)
        weights = scales if expert_scales is None else _gathered(expert_scales, hcom).flatten()[pairs]
        weights = weights.roll(int(self.fault == "rolled_weights"))
        scales = scales.roll(int(self.fault == "rolled_scales"))
        rows = self._window("dispatch", rows)
        if self.fault == "lost_last_row":
            rows, pairs = rows[:-1], pairs[:-1]
        if self.fault == "running_counts":
            counts = counts.cumsum(0)
        if self.fault == "first_counts":
            counts = self.first.setdefault("counts", counts).clone()
        counts[-1] += self.fault == "one_more"

        def padded(defined):
            blank = torch.full((capacity - len(defined), *defined.shape[1:]), torch.nan)
            return torch.cat([defined, blank.to(defined.dtype)])

        return padded(rows), padded(scales), pairs, counts, torch.empty(0), None, padded(weights)

    def npu_moe_distribute_combine_v2(
        self, rows, ids, pairs, _, weights, hcom, ranks, rank, experts, **_more
    ):
        everyone = torch.zeros(ranks * ids.numel(), rows.shape[1])
        everyone[pairs] = rows[: len(pairs)].float()
        if self.fault == "reads_padding":
            everyone += 0 * rows[-1]
        returned = _gathered(everyone, hcom).sum(0).view(ranks, ids.numel(), -1)[rank]
        terms = self._window("combine", returned).view(*ids.shape, -1)
        if self.fault == "first_weights":
            weights = self.first.setdefault("weights", weights.clone())
        if self.fault == "weights_in_16_bits":
            weights = weights.to(rows.dtype)
        if self.fault == "small_weights_skipped":
            weights = weights * (weights > 0.01)
        if self.fault == "normalised_weights":
            weights = weights / weights.sum(1, keepdim=True)
        terms = terms * weights.roll(int(self.fault == "rolled_weights"), 1)[..., None]
        if self.fault == "doubled_pair":
            terms[-1, -1] *= 2
        total = torch.zeros_like(terms[:, 0], dtype=rows.dtype if self.fault == "sum_in_16_bits" else None)
        for term in reversed(terms.unbind(1)):
            total += term
        if self.fault == "truncated_sum":
            total = (total.view(torch.int32) & -(1 << 16)).view(torch.float32)
        return total.to(rows.dtype)
