"""Every command in a fenced block gets past its program's own parser, and names things that exist."""

import argparse
import os
import pkgutil
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from mc2_harness.cases.choosing import spans_in
from mc2_harness.cli import commands as subcommands
from mc2_harness.cli.main import main
from mc2_harness.engine.books import read_books
from mc2_harness.errors import InputError
from mc2_harness.op_interface.loading import load_operators, operator_called
from mc2_harness.scenes.table import scene_called
from tests.docs.pages import PAGES, commands
from tests.tool import ROOT

USERS_OWN = {"my_kernels.py", "my_ops.py", "/usr/local/Ascend/ascend-toolkit/set_env.sh"}
MADE_BY_AN_EARLIER_COMMAND = {"wheels.txt", "LinearAddNorm.generated.xlsx"}
NOT_SHIPPED = USERS_OWN | MADE_BY_AN_EARLIER_COMMAND
SOURCES = (".py", ".sh", ".toml", ".txt")
COMMANDS = {shlex.join(words): words for page in PAGES for words in commands(page)}


class Parsed(Exception):
    """Stops a program once it has its arguments."""


def parsed_by(run, argv):
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(*args):
        raise Parsed(parse(*args))

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop),
        mock.patch.multiple(sys, argv=argv, path=[str(Path(argv[0]).parent), *sys.path]),
        mock.patch.dict(os.environ),
        pytest.raises(Parsed) as stop,
    ):
        run(argv[0], run_name="__main__")
    return stop.value.args[0]


def check_cases(args):
    if "scene" in args:
        scene_called(args.scene)
    if getattr(args, "op", None) and not args.plugin:
        operator_called(args.op, load_operators())
    if getattr(args, "xlsx", None) and "sheet" in args and not NOT_SHIPPED.intersection(map(str, args.xlsx)):
        read_books(args.xlsx, args.sheet, spans_in(args.cases), load_operators().may_have)


def check(words):
    for word in set(words) - NOT_SHIPPED:
        assert not word.endswith(SOURCES) or Path(word).exists(), f"{word} does not exist"
    match words:
        case ["mc2-test", *arguments]:
            check(["python", "mc2_test.py", *arguments])
        case ["torchrun", *arguments]:
            args = parsed_by(runpy.run_module, ["torch.distributed.run", *arguments])
            check(["python", args.training_script, *args.training_script_args])
        case ["python", "-m", *argv]:
            parsed_by(runpy.run_module, argv)
        case ["python", *argv]:
            check_cases(parsed_by(runpy.run_path, argv))
        case ["pip", *_]:
            subprocess.run([sys.executable, "-m", *words, "--help"], check=True)
        case ["make", *_]:
            subprocess.run([*words, "--dry-run"], check=True)
        case _:
            assert words[0] in ("bash", "grep", "source"), f"no check for {words[0]}"


@pytest.fixture(autouse=True)
def in_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


@pytest.mark.parametrize("words", COMMANDS.values(), ids=COMMANDS)
def test_the_command_is_accepted(words):
    check(words)


@pytest.mark.parametrize(
    "line",
    [
        "mc2-test --xlsx excel --no-such-flag",
        "mc2-test --xlsx excel/gone.xlsx",
        "mc2-test --xlsx excel --scene gone",
        "mc2-test --xlsx excel --kernels examples/gone.py",
        "torchrun --nproc_per_node=2 -- mc2_test.py --xlsx excel/aclnnMatmulAllReduce.xlsx --num 9999",
        "python script/get_case_name.py",
        "mc2-test --op gone",
        "make gone",
    ],
)
def test_a_stale_command_is_noticed(line):
    with pytest.raises((AssertionError, InputError, SystemExit, subprocess.CalledProcessError)):
        check(line.split())


def test_the_help_has_one_line_for_each_subcommand(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    listed = re.findall(r"^  (\w+) ", capsys.readouterr().out.partition("commands to")[2], re.MULTILINE)
    assert sorted(listed) == sorted(module.name for module in pkgutil.iter_modules(subcommands.__path__))
