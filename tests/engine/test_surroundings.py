"""Odd terminals, locales and search paths end in no traceback."""

import os
import subprocess
import sys

import pytest
import torch

from mc2_harness import __version__
from mc2_harness.scenes.saved.manifest import BadFile, read_tensor
from tests.sweeps.books import ALL_REDUCE, book, case
from tests.tool import ENTRY, launch, records_in


def shell(folder, words, **variables):
    command = f'"$0" "$1" {words}'
    environment = os.environ | variables
    return subprocess.run(
        ["sh", "-c", command, sys.executable, ENTRY], cwd=folder, env=environment, capture_output=True
    )


def test_the_version_needs_no_workbook(tmp_path):
    assert launch(tmp_path, "--version").status_and_output == (0, f"mc2-test {__version__}\n")


def test_a_full_output_gets_one_line(tmp_path):
    done = shell(tmp_path, f"explain {ENTRY} > /dev/full")
    assert (done.returncode, done.stderr) == (2, b"error: cannot write the output: No space left on device\n")


@pytest.mark.slow
def test_a_closed_output_an_ascii_locale_and_another_op_class(tmp_path):
    book(tmp_path, [case("用例")])
    (tmp_path / "own/op_class").mkdir(parents=True)
    (tmp_path / "own/op_class/__init__.py").touch()
    (tmp_path / "own/mc2-test").write_text(ENTRY.read_text())
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    environment["PYTHONPATH"] = str(ENTRY.parent)
    command = f'"$0" own/mc2-test --xlsx {ALL_REDUCE}.xlsx --world_size 1 --scene mc2_save_npu >&-'
    done = subprocess.run(
        ["sh", "-c", command, sys.executable], cwd=tmp_path, env=environment, capture_output=True
    )
    assert (done.returncode, done.stderr, records_in(tmp_path)["用例"].status) == (0, b"", "PASS")


def test_a_saved_file_whose_name_holds_a_nul_is_a_bad_file(tmp_path):
    with pytest.raises(BadFile, match="cannot be the name of a file"):
        read_tensor(tmp_path / "x\0.bin", torch.uint8)
