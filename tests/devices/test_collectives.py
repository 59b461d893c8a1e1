import pytest
import torch

from mc2_harness.devices import collectives
from mc2_harness.op_interface.layout import Layout
from tests.operators.thread_ranks import on_groups


@pytest.mark.parametrize("size", [1, 3], ids=["alone", "three"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_ways_around_an_old_gloo_give_each_collectives_result(monkeypatch, size, dtype):
    monkeypatch.setattr(collectives, "_OLD_GLOO", True)
    # Exact in bf16, and beyond the range of fp16.
    given = (torch.arange(size * size * 4).view(size, size * 2, 2) * 2.0**20).to(dtype)

    def check(group):
        own, block = given[group.rank], slice(2 * group.rank, 2 * group.rank + 2)
        for collective, expected in (
            (collectives.reduce_scatter, given.sum(0)[block]),
            (collectives.all_gather, given.flatten(0, 1)),
            (collectives.all_to_all, given[:, block].flatten(0, 1)),
        ):
            received = torch.zeros(expected.shape, dtype=dtype)
            collective(received, own, group.on_host)
            assert torch.equal(received, expected)
        total = own.clone()
        collectives.all_reduce(total, group.on_host, async_op=True).wait()
        assert torch.equal(total, given.sum(0))

    on_groups(Layout(size), check)
