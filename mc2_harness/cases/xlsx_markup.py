"""What openpyxl's streaming reader does not show: merged cells, and which formulas were never calculated.

Its other reader is no way out. That one builds every cell of a merged or formatted area, up to billions,
and it reads a missing `fullCalcOnLoad` as true.
"""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element, fromstring, iterparse
from zipfile import ZipFile

from openpyxl.utils import coordinate_to_tuple
from openpyxl.worksheet.cell_range import CellRange
from openpyxl.xml.constants import MAX_ROW, REL_NS, SHEET_MAIN_NS

_ROW, _MERGE, _FORMULA, _VALUE = (f"{{{SHEET_MAIN_NS}}}{tag}" for tag in ("row", "mergeCell", "f", "v"))


@dataclass
class Markup:
    merged: list[CellRange] = field(default_factory=list)
    uncalculated: set[tuple[int, int]] = field(default_factory=set)
    """The row and column of each formula whose saved value is missing or is only a placeholder."""


def read_markup(archive: ZipFile, sheet: str) -> Markup:
    book_part = next(
        part for link, part in _links(archive, "") if link.attrib["Type"].endswith("/officeDocument")
    )
    book = fromstring(archive.read(book_part))
    ids = {each.get("name"): each.get(f"{{{REL_NS}}}id") for each in book.iterfind("{*}sheets/*")}
    sheet_part = next(part for link, part in _links(archive, book_part) if link.get("Id") == ids[sheet])
    # XlsxWriter, which pandas uses, saves 0 for each formula and asks the next reader to calculate.
    zero_is_placeholder = any(
        each.get("fullCalcOnLoad") in ("1", "true") for each in book.iterfind("{*}calcPr")
    )
    markup, line = Markup(), 0
    arrays: list[CellRange] = []
    with archive.open(sheet_part) as source:
        for _, element in iterparse(source):
            if element.tag == _MERGE:
                markup.merged.append(CellRange(element.attrib["ref"]))
            elif element.tag == _ROW:
                previous, line = line, int(float(element.get("r", line + 1)))
                if not previous < line <= MAX_ROW:
                    raise ValueError(f"row {line} is out of order")  # openpyxl would leave it out.
                for column, cell in _cells(element):
                    formula = cell.find(_FORMULA)
                    if formula is not None and formula.get("t") == "array":
                        arrays.append(CellRange(formula.attrib["ref"]))
                    # Only the first cell of an array holds its formula.
                    is_formula = formula is not None or any(
                        area.min_col <= column <= area.max_col for area in arrays
                    )
                    if is_formula and _lacks_value(cell, zero_is_placeholder):
                        markup.uncalculated.add((line, column))
                arrays = [area for area in arrays if line < area.max_row]
                element.clear()
    return markup


def _links(archive: ZipFile, part: str) -> Iterator[tuple[Element, str]]:
    """The links of a part of the file, each with the part that it leads to."""
    folder, name = posixpath.split(part)
    for link in fromstring(archive.read(posixpath.join(folder, "_rels", f"{name}.rels"))):
        yield link, posixpath.normpath(posixpath.join(folder, link.attrib["Target"])).lstrip("/")


def _cells(row: Element) -> Iterator[tuple[int, Element]]:
    column = 0
    for cell in row:
        address = cell.get("r")
        previous, column = column, coordinate_to_tuple(address)[1] if address else column + 1
        if column <= previous:
            raise ValueError(f"cell {address} is out of order")
        yield column, cell


def _lacks_value(cell: Element, zero_is_placeholder: bool) -> bool:
    saved = cell.findtext(_VALUE)
    is_empty_text = saved == "" and cell.get("t") == "str"
    return (not saved and not is_empty_text) or (saved == "0" and zero_is_placeholder)
