"""Text files, and tables in them, as spreadsheets and people save them."""

import csv
import io
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mc2_harness.errors import InputError

_ENCODINGS = ["utf_8", "utf_16", "gb18030"]


def read_text(path: Path) -> str:
    from charset_normalizer import from_path

    try:
        text = from_path(path, cp_isolation=_ENCODINGS).best()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if text is None:
        raise InputError(f"cannot read {path}: it is not text in UTF-8, UTF-16 or GBK. Save it as UTF-8")
    return str(text)


def read_table(path: Path, is_header: Callable[[str], object]) -> list[list[str]]:
    """The header's line decides the separator, since the cells of other lines hold commas of their own."""
    lines, separator = list(io.StringIO(read_text(path), newline="")), ","
    with suppress(csv.Error):  # A table of one column has no separator.
        separator = csv.Sniffer().sniff(next(filter(is_header, lines), "").strip("\r\n"), ",;\t").delimiter
    # Without `strict`, a quote that is never closed would hide all the rows after it.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    rows: list[list[str]] = []
    try:
        rows += reader
    except csv.Error as error:
        raise InputError(f"cannot read {path}, row {len(rows) + 1}: {error}. Check its quotes") from None
    return rows
