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


@pytest.mark.parametrize("assume_lossy", [collectives._LOSSY_GLOO, True], ids=["as_found", "lossy"])
def test_an_fp16_sum_keeps_a_term_that_equals_the_bits_of_the_other(monkeypatch, assume_lossy):
    monkeypatch.setattr(collectives, "_LOSSY_GLOO", assume_lossy)

    def check(group):
        terms = torch.tensor([1, 0x3C00] * 4, dtype=torch.float16).roll(group.rank)
        share = torch.zeros(4, dtype=torch.float16)
        collectives.reduce_scatter(share, terms, group.on_host)
        collectives.all_reduce(terms, group.on_host)
        assert (share.tolist(), terms.tolist()) == ([15360] * 4, [15360] * 8)

    on_groups(Layout(2), check)
