import re

import pytest

from mc2_harness.results.store import load_run
from tests.tool import ROOT, launch

pytestmark = pytest.mark.slow
PAGE = (ROOT / "docs/adding-an-operator.md").read_text()


def test_the_manuals_example_runs_as_written(tmp_path):
    operator, kernels = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    (tmp_path / "my_ops.py").write_text(operator)
    (tmp_path / "my_kernels.py").write_text(kernels)
    passes = []
    for command in re.search(r"```sh\n(.*?)```", PAGE, re.DOTALL)[1].splitlines():
        assert launch(tmp_path, *command.split()[1:]).status == 0
        passes.append([record.status for record in load_run("latest", tmp_path).records].count("PASS"))
    assert passes == [2, 2, 2, 10]
