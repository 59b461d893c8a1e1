"""Private names of torch appear in one module."""

import re

import pytest

from tests.tool import ROOT

PRIVATE = re.compile(
    r"\b(torch|torch_npu|dist)(\.\w+)*\._[a-zA-Z]"
    r"|^ *from torch\S* import (\([^)]*|.*)\b_[a-zA-Z]"
    r"|\._get_(backend|sequence_number)",
    re.MULTILINE,
)
# replay.py becomes a user's script, which cannot import the harness.
ALLOWED = {"torch_compat.py", "replay.py"}


def test_no_other_module_uses_a_private_name_of_torch():
    files = [file for package in ("mc2_harness", "op_class") for file in (ROOT / package).rglob("*.py")]
    assert {file.name for file in files if PRIVATE.search(file.read_text())} == ALLOWED


@pytest.mark.parametrize(
    "code",
    [
        "torch._dynamo.reset()",
        "from torch.utils._pytree import tree_map",
        "from torch.distributed.distributed_c10d import _world",
        "from torch.distributed import (\n    Store,\n    _make_nccl_premul_sum,\n)",
        "group._get_backend(device)",
    ],
)
def test_a_private_name_is_noticed(code):
    assert PRIVATE.search(code)
