import pytest

from tests.tool import launch

KERNELS = """
import torch.distributed as dist
from mc2_harness import process_group

def npu_mm_all_reduce_base(x1, x2, hcom):
    total = x1.float() @ x2.float()
    if dist.get_rank() != 1:
        dist.all_reduce(total, group=process_group(hcom))
    return total.to(x1.dtype)
"""


@pytest.mark.slow
def test_the_rank_that_skips_a_collective_is_named_even_among_two(tmp_path):
    (tmp_path / "skips.py").write_text(KERNELS)
    flags = ["--op", "aclnnMatmulAllReduce", "--set", "m=4", "--kernels", "skips.py"]
    [record] = launch(tmp_path, *flags, "--world_size", 2, "--timeout", 2).run.records
    assert (record.status, record.ranks) == ("TIMEOUT", [1])
    assert record.message.startswith("rank 1 skipped a collective that rank 0 began in phase 'fused'")
