"""loaded.jsonl: each file of code that a run loaded, with the digest of its content."""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

LOADED = "loaded.jsonl"


class LoadedFile(NamedTuple):
    path: str
    digest: str
    is_local: bool
    """Whether it is the user's own, and not part of an installed package or of this tool."""


def note_loaded(folder: Path, file: LoadedFile) -> None:
    """Several processes may do this at once, so a line is one write."""
    with (folder / LOADED).open("ab", buffering=0) as log:
        log.write(f"\n{json.dumps(file)}".encode())


def read_loaded(folder: Path) -> list[LoadedFile]:
    files = []
    with suppress(FileNotFoundError):
        for line in (folder / LOADED).read_bytes().split(b"\n"):
            with suppress(ValueError, TypeError):  # a process was killed while it wrote this line
                files.append(LoadedFile(*json.loads(line)))
    return list(dict.fromkeys(files))
