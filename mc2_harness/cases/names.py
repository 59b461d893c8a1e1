"""What the names of files, headers and cases stand for."""

import hashlib
import re
import sys
from functools import lru_cache
from pathlib import Path

from mc2_harness.cases.cells import plain_text

# File systems allow 255, and outputs put a prefix or a suffix on the name.
MAX_FOLDER_BYTES = 200

FIRST_SHEET = "Sheet1"
ILLEGAL_SHEET = "exception"
# The shipped workbooks have these beside their first sheet. They run only when they are asked for.
OPTIONAL_SHEETS = (ILLEGAL_SHEET, "models", "huge")
# `import` writes these columns. They do not change how a case runs.
PRODUCTION_CALLS, PRODUCTION_US, IMPORT_NOTES = "production_calls", "production_us", "import_notes"

_FILE_ENCODING = sys.getfilesystemencoding()
_HARMLESS = re.compile(r"\w[\w.+=,@-]*")
_COPY_MARKS = re.compile(r"^(copy of |副本 ?)+|([ _-]*(\(\d+\)|副本)|[ _-]+\(?copy( \d+)?\)?| \d+)+$", re.I)


def operator_name(path: Path) -> str:
    """The file's name up to its first dot, less what a browser or file manager adds to a copy."""
    return _COPY_MARKS.sub("", plain_text(path.name).partition(".")[0].strip())


@lru_cache(maxsize=1024)
def column_name(header: str) -> str:
    """A header as columns are looked up: `World Size ` is `world_size`."""
    return "_".join(plain_text(header).lower().replace("-", " ").replace("_", " ").split())


def folder_name(case_name: str) -> str:
    """One safe path component, different for each name; the name itself when it is harmless."""
    encoded = case_name.encode(errors="surrogatepass")
    # The locale's encoding may lack some characters.
    writable = case_name.encode(_FILE_ENCODING, "replace").decode(_FILE_ENCODING)
    if len(encoded) <= MAX_FOLDER_BYTES and _HARMLESS.fullmatch(writable):
        return case_name
    readable = re.sub(r"\W+", "_", writable)[:40].strip("_") or "case"
    # No harmless name holds a tilde, so the two kinds cannot collide.
    return f"{readable}~{hashlib.sha256(encoded).hexdigest()[:32]}"
