"""The READMEs and the manual, taken apart."""

import re
import shlex

from tests.tool import ROOT

READMES = sorted(ROOT.glob("README*.md"))
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = READMES + MANUAL

_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_PROGRAM = re.compile(r"(\.venv/bin/)?(mc2-test|python3?|torchrun|make|pip|bash) ")


def name_of(page):
    return str(page.relative_to(ROOT))


def prose(page):
    return _FENCED.sub("", page.read_text("utf-8"))


def _blocks(page):
    for language, text in _FENCED.findall(page.read_text("utf-8")):
        yield language, text.replace("\\\n", "").splitlines()


def _words(line):
    program, *words = shlex.split(line.removeprefix("$ "), comments=True)
    return [program.removeprefix(".venv/bin/"), *words]


def commands(page):
    """Every line of an `sh` block, and those of other blocks that call a program."""
    return [
        _words(line)
        for language, lines in _blocks(page)
        for line in lines
        if line.startswith("$ ") or _PROGRAM.match(line) or (language == "sh" and line[:1] not in "#")
    ]


def transcripts(page):
    """Each `console` block's command, and the lines that it is said to print."""
    return [(_words(lines[0]), lines[1:]) for language, lines in _blocks(page) if language == "console"]
