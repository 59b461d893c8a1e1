import math
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mc2_harness.cases.cells import CellError, format_cell, parse_cell, raw_cell

SCALARS = st.none() | st.booleans() | st.integers(-(2**127), 2**127) | st.floats() | st.text(max_size=12)
WORDS = st.sampled_from(["nan", "Inf", "None", "True", "if", "fp16", "1", "[1]", "，", "‘", " a", "a.b"])
VALUES = st.recursive(
    SCALARS | WORDS,
    lambda inner: st.lists(inner, max_size=4) | st.lists(inner, max_size=4).map(tuple),
    max_leaves=12,
)
TOKENS = [*"[](),*+-/%|.'01x（，\\\0", "**", "//", "<<", "99", "0.5", "1e308", "2j", "nan", "None", "[1]"]


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        ("[96,4096]", "[96, 4096]"),
        ("[[1],[2],]", "[[1], [2]]"),
        ("(-5.0,5.0)", "(-5.0, 5.0)"),
        ("[(0,10),['inf','-inf']]", "[(0, 10), ['inf', '-inf']]"),
        ("fp8_e4m3fn", "fp8_e4m3fn"),
        ("'torch.float16'", "torch.float16"),
        ("[fp16, torch.bfloat16]", "['fp16', 'torch.bfloat16']"),
        ("[4*1024, 2**10-1, 9//2, 9%2, 8/2, +1]", "[4096, 1023, 4, 1, 4.0, 1]"),
        ("128<<32 | 128<<16 | 128", "549764202624"),
        ("[(-1,1)]*2 + [None]", "[(-1, 1), (-1, 1), None]"),
        ("[NaN, -inf, float('inf'), -np.inf]", "[nan, -inf, inf, -inf]"),
        ("【（－１，１）、‘fp16’，“a”】\u3000", "[(-1, 1), 'fp16', 'a']"),
        ("\xa0[[1,\n 2],]", "[[1, 2]]"),
        ("48_7168_T-G", "48_7168_T-G"),
        ("per-block", "per-block"),
        ("10³", "10³"),
        ("2^10", "2^10"),
        ("1in", "1in"),
    ],
)
def test_spellings(text, printed, recwarn):
    assert str(parse_cell(text)) == printed
    assert not recwarn


@pytest.mark.parametrize(
    ("raw", "value"),
    [(None, None), (" ", None), ("None", None), ("True", True), ("8", 8), (8.5, 8.5), (False, False)],
)
def test_scalars(raw, value):
    assert repr(parse_cell(raw)) == repr(value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[[1,2],[3,4]", "brackets that match"),
        ("[128 256]", "between commas"),
        ("[128×256]", "between commas"),
        ("[(-1)**0.5]", "between commas"),
        ("['a'*3]", "between commas"),
        ("[1/0]", "divides by zero"),
        ("10.0**99**2", "numbers below"),
        ("9**9**9", "numbers below"),
        ("1<<10**12", "numbers below"),
        (f"[{10**40}]", "numbers below"),
        ("2**100*2**100", "numbers below"),
        ("[0]*10**12", "10,000 items"),
        ("[[0]*9000]*9000", "10,000 items"),
        ("[[0]*9000,[0]*9000]", "10,000 items"),
        ("[" * 40 + "]" * 40, "32 levels"),
        ("1" + "+1" * 4000, "32 levels"),
        ("-" * 9000 + "1", "32 levels"),
        ("x" * 10_001, "10,000 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_refusals(text, expected):
    with pytest.raises(CellError, match=expected) as caught:
        parse_cell(text)
    assert len(str(caught.value)) < 200


def test_code_is_never_run(tmp_path):
    code = f"open({str(tmp_path / 'made')!r}, 'w')"
    assert parse_cell(code) == code
    with pytest.raises(CellError):
        parse_cell(f"[{code}]")
    assert not list(tmp_path.iterdir())


@settings(max_examples=300)
@given(VALUES)
@pytest.mark.slow
def test_every_value_round_trips(value):
    assert repr(parse_cell(format_cell(value))) == repr(value)


@settings(max_examples=500)
@given(st.text(st.characters()) | st.lists(st.sampled_from(TOKENS), max_size=12).map("".join))
def test_any_text_gives_a_value_or_the_parsers_own_error(text):
    with suppress(CellError):
        value = parse_cell(text)
        assert repr(parse_cell(format_cell(value))) == repr(value)


@pytest.mark.parametrize(
    ("value", "raw"),
    [
        (True, 1),
        (8.0, 8),
        (0.5, 0.5),
        (0.1 + 0.2, "0.30000000000000004"),
        (2**60, str(2**60)),
        (-math.inf, "-inf"),
    ],
)
def test_a_number_that_a_spreadsheet_would_change_is_stored_as_text(value, raw):
    assert repr(raw_cell(value)) == repr(raw)
