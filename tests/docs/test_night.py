"""The night in docs/nightly.md runs as it is shown."""

import re

import pytest

from tests.docs.pages import transcripts
from tests.tool import ROOT, launch

# Times, run ids and the last digits of a sum vary.
VARYING = re.compile(r"\d+\.\d+|\d{8}-\d{6}-\w+")
OMITTED = "..."


@pytest.mark.slow
def test_each_command_prints_what_is_shown(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    statuses = []
    for (_, *words), shown in transcripts(ROOT / "docs/nightly.md"):
        process = launch(tmp_path, *words)
        statuses.append(process.status)
        printed = VARYING.sub("#", process.output).splitlines()
        for line in (VARYING.sub("#", line) for line in shown if line.strip() != OMITTED):
            start = line.removesuffix(OMITTED)
            assert any(each == line or (start != line and each.startswith(start)) for each in printed), line
    assert statuses == [0, 1, 1, 0, 0, 0]


def test_the_waiver_is_shown_as_it_is_in_its_file():
    assert (ROOT / "examples/night/waivers.toml").read_text() in (ROOT / "docs/nightly.md").read_text("utf-8")
