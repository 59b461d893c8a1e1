import re
import shutil

import pytest

from mc2_harness.results.store import load_run
from tests.tool import ROOT, launch

pytestmark = pytest.mark.slow


def test_the_manuals_example_runs_as_written(tmp_path):
    page = (ROOT / "docs/adding-an-operator.md").read_text()
    operator, kernels = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(operator.splitlines()) + len(kernels.splitlines()) < 60
    for folder in ("op_class", "script"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "mc2_harness").symlink_to(ROOT / "mc2_harness")
    shutil.copy(ROOT / "mc2_test.py", tmp_path)
    (tmp_path / "docs").mkdir()
    (tmp_path / re.search(r"all of `(.*?)`", page)[1]).write_text(operator)
    (tmp_path / "my_kernels.py").write_text(kernels)

    for command in re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].splitlines():
        _, program, *words = command.split()
        status, output = launch(tmp_path, *words, program=program).status_and_output
        assert status == 0, output
    records = load_run("latest", tmp_path).records
    assert [record.status for record in records] == ["PASS"] * 20
    assert any("residual" in record.case_name for record in records)
    assert "`is_residual`" in (tmp_path / "docs/operators.md").read_text()
