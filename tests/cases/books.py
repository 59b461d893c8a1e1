"""Workbooks and a small operator's columns for the tests of mc2_harness.cases."""

import zipfile
from typing import Annotated

import openpyxl
from pydantic import Field

from mc2_harness.cases.columns import Columns, Dtype, Dtypes, OneOf, Ranges, Shapes, Switch
from mc2_harness.cases.workbook import read_rows


class Matmul(Columns):
    input_tensor_shape: Shapes = Field(description="Shapes of x1 and x2.")
    input_tensor_dtype: Dtypes
    input_tensor_range: Ranges
    is_trans_b: Switch = False
    outdtype: Annotated[Dtype, OneOf("fp16", "bf16")] = "fp16"


HEADER = [
    "case_name",
    "world_size",
    "input_tensor_shape",
    "input_tensor_dtype",
    "input_tensor_range",
    "is_trans_b",
]
FIRST = ["first", 8, "[[4,512],[64,512]]", "['fp16','fp16']", "[(-1,1),(0,5)]", 1]
SECOND = ["第二", 8, "[[2,3],[3,5]]", "['bf16','bf16']", "[('inf','-inf'),(-1,1)]", 0]


def save(folder, lines, merged=(), name="aclnnMatmul.xlsx"):
    book = openpyxl.Workbook()
    book.active.title = "level0"
    for line in lines:
        book.active.append(line)
    for area in merged:
        book.active.merge_cells(area)
    book.create_sheet("notes").append(["Ask before editing."])
    book.save(folder / name)
    return folder / name


def edit_xml(path, old, new):
    """Changes the first sheet in a way that openpyxl cannot write."""
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    sheet = "xl/worksheets/sheet1.xml"
    assert old.encode() in parts[sheet]
    parts[sheet] = parts[sheet].replace(old.encode(), new.encode())
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)


def changed(line, **cells):
    return [cells.get(column, value) for column, value in zip(HEADER, line, strict=True)]


def cases(path):
    return {row.origin.number: Matmul.from_row(row) for row in read_rows(path, None)}
