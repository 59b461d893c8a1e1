"""Writing files so that a reader never sees half of one, and a failure names its cause."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mc2_harness.errors import InputError


@contextmanager
def writing(path: Path, advice: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}.{advice}") from error


def replace_file(path: Path, content: bytes, advice: str = "") -> None:
    """Leaves the old content in place unless all of the new one could be written."""
    with writing(path, advice):
        if path.exists() and not path.is_file():
            # Renaming would replace a device or a pipe, such as /dev/stdout.
            path.write_bytes(content)
            return
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.part")
        try:
            draft.write_bytes(content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def printable(text: str) -> str:
    """Spells out the characters that XML, and so a workbook, cannot hold: ESC becomes \\x1b."""
    return re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]", lambda found: ascii(found[0])[1:-1], text)
