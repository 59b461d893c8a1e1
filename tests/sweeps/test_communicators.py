from pathlib import Path

from mc2_harness.op_interface.points import cells_of, modest_point
from tests.sweeps.books import book
from tests.tool import launch, statuses
from tests.tools.subjects import OPERATORS

KERNELS = Path(__file__).with_name("communicator_kernels.py")


def test_a_communicator_carries_only_what_its_kernel_allows_and_is_released(tmp_path):
    names = []
    for name, count in (("aclnnQuantAllReduce", 2), ("EngramFetch", 4)):
        op = OPERATORS[name]
        rows = [cells_of(op, modest_point(op, 2)) | {"case_name": f"{name}{i}"} for i in range(count)]
        book(tmp_path / "books", rows, name)
        names += [row["case_name"] for row in rows]
    done = launch(tmp_path, "--xlsx", "books", "--device", "cpu", "--world_size", 2, "--kernels", KERNELS)
    assert statuses(done.records) == dict.fromkeys(names, "PASS")
    _, *later = (tmp_path / "open_files").read_text().split()
    assert later == later[:1] * 3
