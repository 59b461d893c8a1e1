"""The READMEs' transcripts are what the commands print."""

import re
import shlex
import subprocess

import pytest

from tests.docs.pages import name_of, transcripts
from tests.tool import ROOT, launch

# Seconds and run ids change, and the last digits of a sum depend on the processor.
VARYING = re.compile(r"\d+\.\d+|\d{8}-\d{6}-\w+")
OMITTED = "..."
GUIDE = ROOT / "docs/guide.zh-CN.md"


def arguments_of(words):
    """What make would run, since the tests have an environment already."""
    if words[0] != "make":
        return words[1:]
    recipe = subprocess.check_output([*words, "--dry-run", "--no-print-directory"], cwd=ROOT, text=True)
    _python, script, *arguments = shlex.split(recipe.splitlines()[-1])
    assert script == "mc2_test.py"
    return arguments


@pytest.mark.parametrize("page", [ROOT / "README.zh-CN.md", GUIDE], ids=name_of)
def test_the_translation_shows_the_same_output(page):
    english, chinese = transcripts(ROOT / "README.md"), transcripts(page)
    assert chinese and all(transcript in english for transcript in chinese)


def test_the_guide_has_the_operator_and_the_commands_that_are_run_in_english():
    english = (ROOT / "docs/adding-an-operator.md").read_text("utf-8")
    blocks = re.findall(r"```(?:python|sh)\n.*?```", english, re.DOTALL)
    assert len(blocks) >= 3 and all(block in GUIDE.read_text("utf-8") for block in blocks[:3])


@pytest.mark.parametrize(("words", "shown"), transcripts(ROOT / "README.md"), ids=["demo", "failure"])
def test_the_command_prints_what_is_shown(words, shown, tmp_path):
    for folder in ("excel", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    process = launch(tmp_path, *arguments_of(words), fresh=True)

    assert process.status == any(line.startswith("FAIL") for line in shown), process.stderr
    printed = VARYING.sub("#", process.stdout).splitlines()
    for line in shown:
        assert line.strip() == OMITTED or VARYING.sub("#", line) in printed, process.stdout
