"""Packs the doctor's text files, and nothing else, into one archive."""

import io
import json
import os
import tarfile
import time
from collections.abc import Iterator
from pathlib import Path

from mc2_harness.results.files import replace_file
from mc2_harness.tools.doctor.redaction import Redactor

REPORT = "report.txt"
_LOGS = (REPORT, "*.log", "*/runs/*/cases/*/rank*.txt", "log/**/*.log")
_RECORDS = ("*/runs/*/run.json", "*/runs/*/plan.jsonl", "*/runs/*/results.jsonl")
_MOST_LOG_BYTES = 1 << 18


def write_archive(folder: Path, redactor: Redactor) -> Path:
    variables = "".join(f"{name}={value}\n" for name, value in redactor.allowed.items())
    texts = {"environment.txt": redactor.text(variables)}
    texts |= {name: redactor.text(_end_of(folder / name)) for name in _matching(folder, _LOGS)}
    texts |= {name: _redacted_record(folder / name, redactor) for name in _matching(folder, _RECORDS)}
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in texts.items():
            content = text.encode(errors="backslashreplace")
            member = tarfile.TarInfo(f"{folder.name}/{name}")
            member.size, member.mtime = len(content), int(time.time())
            archive.addfile(member, io.BytesIO(content))
    path = folder.with_name(f"{folder.name}.tar.gz")
    replace_file(path, packed.getvalue())
    return path


def _matching(folder: Path, patterns: tuple[str, ...]) -> Iterator[str]:
    """A link is not followed: it may lead out of the folder."""
    for path in sorted(path for pattern in patterns for path in folder.glob(pattern)):
        name = path.relative_to(folder)
        if path.is_file() and path.resolve() == folder.resolve() / name:
            yield str(name)


def _end_of(log: Path) -> str:
    with log.open("rb") as file:
        if file.seek(max(file.seek(0, os.SEEK_END) - _MOST_LOG_BYTES, 0)):
            file.readline()  # the cut may have split a secret
        return file.read().decode(errors="replace")


def _redacted_record(path: Path, redactor: Redactor) -> str:
    """A step that was killed may have left half a line, which is dropped."""
    text = path.read_text("utf-8", "replace")
    documents = text.split("\n")[:-1] if path.suffix == ".jsonl" else [text]
    return "".join(f"{json.dumps(redactor.json(json.loads(each)))}\n" for each in documents if each.strip())
