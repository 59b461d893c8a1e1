"""A case: an operator's name, its cells, its own name, and where it came from."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from mc2_harness.cases.cells import Raw, raw_cell
from mc2_harness.cases.files import ROUTING_FILE, digest_of
from mc2_harness.cases.names import column_name


class Origin(BaseModel):
    """Where a case came from. It is shown and recorded, but it never decides how the case runs."""

    model_config = ConfigDict(frozen=True)

    workbook: str = ""
    """Empty if the case is not from a file."""
    sheet: str = "Sheet1"
    number: int = 1
    """As for --cases: case 1 is the row under the header."""
    flags: tuple[str, ...] = ()
    """The command-line words that choose this case again."""
    header_row: int = 1
    letters: dict[str, str] = {}
    """Where each column is in the sheet."""
    upper_headers: dict[str, str] = {}
    """What is written above a column's header, as in a header of two rows."""

    def locate(self, column: str | None = None) -> str:
        """Such as `cases.xlsx, Sheet1!C7 (input_tensor_shape)`."""
        line = self.header_row + self.number
        place = f"!{self.letters[column]}{line}" if column in self.letters else f" row {line}"
        where = f"{Path(self.workbook).name}, {self.sheet}{place}" if self.workbook else f"case {self.number}"
        return where + (f" ({column})" if column else "")


class SavedInputs(BaseModel):
    """Where each rank finds a case's tensors."""

    paths: list[str]
    """Its folder in a capture, or its file from a failed case."""
    calls: list[int] = []
    """In a capture: which of its calls this is."""
    digest: str


class Case(BaseModel):
    """One case as its source gave it. No cell is parsed yet."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    op: str
    name: str
    cells: dict[str, Raw]
    overrides: dict[str, Raw] = {}
    """What flags put in place of cells. They belong to the run, so the fingerprint leaves them out."""
    illegal: bool = False
    """Whether its source says that the kernel must refuse it."""
    problems: dict[str, str] = {}
    """Why a column's cell cannot be used. It matters only to whoever reads that column."""
    unnamed: dict[str, Raw] = {}
    """The cells that are under no header, by their column's letter."""
    origin: Origin = Origin()
    notes: tuple[str, ...] = ()
    """What its source has to say beside its result."""
    not_run: tuple[Literal["SKIP", "ERROR"], str] | None = None
    """Its result and the reason, if its source knows that it cannot run."""
    saved: SavedInputs | None = None
    """Set if it runs on these, and not on drawn data."""

    @classmethod
    def of(
        cls, cells: Mapping[str, object], *, op: str = "", illegal: bool = False, origin: Origin | None = None
    ) -> "Case":
        """The case that these Python values would be in a workbook."""
        raw = {column_name(header): raw_cell(value) for header, value in cells.items()}
        origin = origin or Origin()
        name = name_of(raw, origin.sheet, origin.number)
        return cls(op=op, name=name, cells=raw, illegal=illegal, problems={}, origin=origin)

    def with_overrides(self, overrides: Mapping[str, Raw]) -> "Case":
        """A flag's words of arithmetic are added to the cell's, so that no demand of the cell is lost."""
        if overrides == self.overrides == {}:
            return self
        if "arithmetic" in overrides and (own := self.text("arithmetic")):
            overrides = {**overrides, "arithmetic": f"{own},{overrides['arithmetic']}"}
        return self.model_copy(update={"overrides": dict(overrides)})

    @property
    def fingerprint(self) -> str:
        """Changes when a cell or the routing file does, but not when rows or columns move."""
        content = sorted(item for item in self.cells.items() if item[1] is not None)
        if path := self.text(ROUTING_FILE):
            content.append((ROUTING_FILE, digest_of(path)))
        if self.saved:
            content.append(("", self.saved.digest))
        return hashlib.sha256(json.dumps([*content, *sorted(self.problems)]).encode()).hexdigest()[:16]

    def text(self, column: str) -> str | None:
        """A cell as free text on one line."""
        return _text(self.overrides.get(column, self.cells.get(column)))


def name_of(cells: Mapping[str, Raw], sheet: str, number: int) -> str:
    return _text(cells.get("case_name")) or f"{sheet}_case{number}"


def _text(raw: Raw) -> str | None:
    if raw is None or raw == "None":
        return None
    text = " ".join(str(raw).split())
    # Workbooks may quote any word, as in Python.
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" and text.count(text[0]) == 2
    return (text[1:-1] if quoted else text) or None
