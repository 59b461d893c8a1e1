"""The operator file of the first release's manual. Its two frozen copies here must never be edited."""

import shutil
from pathlib import Path

import pytest

from mc2_harness.results.store import load_run
from tests.tool import ROOT, launch

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
NAME = "aclnnMatmulAllReduceResidual"


def test_it_runs_unchanged_in_a_checkout(tmp_path):
    for folder in ("op_class", "script"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "mc2_harness").symlink_to(ROOT / "mc2_harness")
    shutil.copy(ROOT / "mc2_test.py", tmp_path)
    (tmp_path / "docs").mkdir()
    shutil.copy(HERE / "operator_file.txt", tmp_path / "op_class/aclnn_matmul_all_reduce_residual.py")
    shutil.copy(HERE / "kernels_file.txt", tmp_path / "my_kernels.py")

    status, output = launch(tmp_path, NAME, program="script/write_workbooks.py").status_and_output
    assert status == 0, output
    flags = ["--xlsx", f"excel/{NAME}.xlsx", "--kernels", "my_kernels.py", "--world_size", 2]
    status, output = launch(tmp_path, *flags, program="mc2_test.py").status_and_output
    assert status == 0, output
    records = load_run("latest", tmp_path).records
    assert [record.status for record in records] == ["PASS"] * 32
    assert any("residual" in record.case_name for record in records)
    assert "`is_residual`" in (tmp_path / "docs/operators.md").read_text()
