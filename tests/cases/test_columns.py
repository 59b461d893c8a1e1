import math
from contextlib import suppress
from typing import Annotated, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import create_model, model_validator

from mc2_harness.cases import columns as c
from mc2_harness.cases.case import Case, Origin
from tests.cases.books import FIRST, HEADER, Matmul

CHOICE = Annotated[c.Word, c.OneOf("sum", "max")]


def read(kind, cell, default=...):
    return create_model("One", __base__=c.Columns, x=(kind, default)).from_row(Case.of({"x": cell})).x


def row(**cells):
    return Case.of(dict(zip(HEADER, FIRST, strict=True)) | cells)


@pytest.mark.parametrize(
    ("kind", "cells", "value"),
    [
        (c.Switch, [1, "1", "1.0", "True", "true", "TRUE", "yes", "Y", "'true'", "是"], True),
        (c.Switch, [0, "0", "False", "false", "no", "N", "否"], False),
        (c.Integer, [8, "8", "8.0", "08", "'8'", "2*4", "16/2", "８"], 8),
        (CHOICE, ["sum", "SUM", "'Sum'"], "sum"),
        (c.Shape, ["[128]", "(128,)", "(128)", 128, "[[128]]", "[128.0]"], (128,)),
        (c.Shapes, ["[[0,2],[]]", "[(0,2),None]"], ((0, 2), ())),
        (c.Shapes, ["[2,3]", "[[2,3]]"], ((2, 3),)),
        (c.Dtype, ["fp16", "FP16", "'torch.float16'", "torch.half", "DT_FLOAT16", "[np.float16]"], "fp16"),
        (c.Dtype, ["torch.float8_e4m3fn", "fp8_e4m3"], "fp8_e4m3fn"),
        (
            c.Dtypes,
            ["[bfloat16,int8,None]", "['bf16','int8',[]]", "bf16,int8,bf16"],
            ("bf16", "int8", "bf16"),
        ),
        (c.Range, ["(2,2)", "[2.0,'2']", "[[2,2]]"], (2.0, 2.0)),
        (c.Range, ["['inf','-inf']", "(inf,-inf)"], (math.inf, -math.inf)),
        (c.Ranges, ["[('nan',1),[]]", "[[nan,1],None]"], ((math.nan, 1.0), (-1.0, 1.0))),
        (c.Integers, ["[1,-3]", "1,-3"], (1, -3)),
        (c.RankLists, ["[[0,2],[1,3]]", "(0,2),(1,3)"], ((0, 2), (1, 3))),
        (str, ["1_2 [x", "'1_2 [x'", "1_2\n[x"], "1_2 [x"),
    ],
)
def test_spellings(kind, cells, value):
    assert [repr(read(kind, cell)) for cell in cells] == [repr(value)] * len(cells)


@pytest.mark.parametrize(
    ("kind", "cell", "message"),
    [
        (c.Switch, "ture", "found 'ture', expected 1 or 0"),
        (c.Switch, 2, "found 2, expected 1 or 0"),
        (c.Integer, 8.5, "found 8.5, expected a whole number"),
        (c.Integer, "True", "found True, expected a whole number"),
        (c.Integer, "8,192", "found (8, 192), expected a whole number"),
        (c.Integer, None, "found an empty cell"),
        (CHOICE, "avg", "found 'avg', expected one of sum, max"),
        (CHOICE, "[sum,max]", "found ['sum', 'max'], expected one word"),
        (Literal[0, 1], 2, "found 2, expected 0 or 1"),
        (c.Shape, "128x256", "found '128x256', expected a shape"),
        (c.Shape, "[[1],[2]]", "found [[1], [2]], expected a shape"),
        (c.Shapes, "[[1,2],[-3]]", "found [-3], expected a shape"),
        (c.Shapes, "[[1,2]", "found '[[1,2]', expected numbers or words"),
        (c.Dtypes, "[fp16,fp8]", "found 'fp8', expected a dtype: fp16, bf16"),
        (c.Dtypes, "[None,fp16]", "found None, expected a dtype"),
        (c.Range, "(5,-5)", "found (5, -5), expected a range with its lower bound first"),
        (c.Ranges, "[(0,1),(0,1,2)]", "found (0, 1, 2), expected a range of two numbers"),
        (c.RankLists, "[[0,-1]]", "found [0, -1], expected a list of ranks"),
        (str, "x" * 10_001, "found 'xxx"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_refusals(kind, cell, message):
    with pytest.raises(c.RowError) as caught:
        read(kind, cell)
    assert str(caught.value).startswith(f"case 1 (x): {message}")


@pytest.mark.parametrize("cell", [None, " ", "None", "[]", "''"])
def test_an_empty_cell_takes_the_default(cell):
    assert read(c.Range, cell, default=(0.0, 3.0)) == (0.0, 3.0)


def test_common_columns():
    case = c.Columns.from_row(
        Case.of(
            {"graph_type": "static", "ep_size": 0, "tp_size": "2", "remark": "[["}, origin=Origin(number=7)
        )
    )
    assert case == c.Columns(case_name="Sheet1_case7", tp_size=2)
    assert Matmul.from_row(row(graph_type="2.0")).graph_type == 2


@pytest.mark.parametrize(
    ("column", "cell"), [("world_size", 0), ("seed", -1), ("ep_size", -2), ("outdtype", "int8")]
)
def test_values_out_of_range(column, cell):
    with pytest.raises(c.RowError, match=rf"\({column}\): found {cell!r}, expected"):
        Matmul.from_row(row(**{column: cell}))


def test_an_operators_own_check_is_located():
    class Strict(Matmul):
        @model_validator(mode="after")
        def refuse(self):
            raise c.ColumnError("is_trans_b", "x1 has K=512\nbut x2 has K=64")

    with pytest.raises(c.RowError, match=r"^case 1 \(is_trans_b\): x1 has K=512 but x2 has K=64$"):
        Strict.from_row(row())


def test_a_missing_column_names_the_header_that_resembles_it():
    with pytest.raises(c.RowError, match=r"no such column.*Is the header input_tensor_shapes meant"):
        Matmul.from_row(Case.of({"input_tensor_shapes": "[[1]]"}))


def test_columns_are_listed():
    listed = {column.name: column for column in c.list_columns(Matmul)}
    assert (listed["input_tensor_shape"].required, listed["input_tensor_shape"].description) == (
        True,
        "Shapes of x1 and x2.",
    )
    assert (listed["outdtype"].default_text, listed["outdtype"].choices) == ("fp16", ("fp16", "bf16"))
    assert (listed["is_trans_b"].default_text, listed["is_trans_b"].choices) == ("0", ("0", "1"))


@given(
    st.sampled_from(list(Matmul.model_fields)),
    st.recursive(st.none() | st.integers() | st.floats() | st.text(max_size=5), st.lists, max_leaves=5),
)
def test_any_cell_gives_a_case_or_a_row_error(column, value):
    with suppress(c.RowError):
        assert Matmul.from_row(row(**{column: value})).case_name
