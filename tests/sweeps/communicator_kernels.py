"""The cpu kernels, with the demands that CANN's kernels make on their communicators."""

from pathlib import Path

import torch.distributed as dist

from mc2_harness import process_group
from mc2_harness.torch_compat import collectives_begun, group_name
from tests.shipped_kernels import kernels

_counts, _used = [], set()


def quant_all_reduce(x, scales, hcom, *args, **keywords):
    assert process_group(hcom) is dist.group.WORLD, "the kernel's window is on the default communicator"
    assert _counts[-1:] in ([], [collectives_begun(dist.group.WORLD)]), "it carried another collective"
    output = kernels()["quant_all_reduce"](x, scales, hcom, *args, **keywords)
    _counts.append(collectives_begun(dist.group.WORLD))
    return output


class ElasticBuffer(kernels()["ElasticBuffer"]):
    def __init__(self, group, **keywords):
        assert group_name(group) not in _used, "the communicator has had a buffer"
        _used.add(group_name(group))
        super().__init__(group, **keywords)
        if group.rank() == 0:
            with Path("open_files").open("a") as log:
                print(len(list(Path("/proc/self/fd").iterdir())), file=log)
