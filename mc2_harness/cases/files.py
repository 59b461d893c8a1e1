"""The content of a file that a cell names is a part of the case."""

import hashlib
from functools import lru_cache
from pathlib import Path

ROUTING_FILE = "routing_file"


def digest_of(path: str) -> str:
    """Empty if there is no such file to read. Whoever reads the file gives the reason."""
    try:
        file = Path(path).resolve()
        status = file.stat()
        return _digest(file, status.st_ctime_ns, status.st_size) if file.is_file() else ""
    except (OSError, ValueError):
        return ""


@lru_cache(maxsize=64)
def _digest(file: Path, *_version: int) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
