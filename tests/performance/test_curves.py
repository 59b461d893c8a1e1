"""Curves, crossovers and the limit of overlap, from seeded samples."""

import numpy as np
import pytest
from openpyxl import load_workbook

from mc2_harness.cases.assignments import combinations
from mc2_harness.cases.workbook import read_rows
from mc2_harness.cases.writer import write_workbook
from mc2_harness.engine.planned import parse, place
from mc2_harness.errors import InputError
from mc2_harness.results.curves import curves_of
from mc2_harness.results.record import Status
from mc2_harness.results.report.merge import merge
from mc2_harness.results.timing_statistics import figures_of
from mc2_harness.tools.generate.operator_cases import assigned_cases
from op_class.registry import operators
from tests.performance.sweeps import OP, row
from tests.results import samples
from tests.results.nights import form, timed
from tests.tool import call, rows_of

SPEED_UPS = {"+": 1.3, "-": 0.7, "=": 1.0}


def point(rng, m, sign="+", noise=0.0, **fields):
    """The sign says whether fused wins, loses or ties. F is a wrong result that was fast, and s a skip."""
    timing = (
        None if sign == "s" else timed(rng, 100 / SPEED_UPS.get(sign, 2), 100, noise=noise, valid=sign != "F")
    )
    if sign == "=":
        timing.cascade = timing.fused
    status = {"F": Status.FAIL, "s": Status.SKIP}.get(sign, Status.PASS)
    return samples.record(m, status, **{"purpose": "performance", "timing": timing, "form": form(m)} | fields)


def sweep(signs, rng=None, **fields):
    rng = rng or np.random.default_rng(0)
    return [point(rng, 16 << step, sign, **fields) for step, sign in enumerate(signs)]


def curves(records):
    return curves_of((record, None) for record in records)


@pytest.mark.parametrize(
    ("signs", "size", "text"),
    [
        ("---++", 128, "fused is faster from m=128; slower at m=16 to 64"),
        ("+++", 16, "fused is faster at every timed size, from m=16"),
        (
            "--=",
            None,
            "no crossover: fused is never clearly faster; slower at m=16 to 32; no clear difference at m=64",
        ),
        ("++-", None, "no crossover: fused does not stay faster; faster at m=16 to 32; slower at m=64"),
        ("-+-++", 128, "fused is faster from m=128; slower at m=16, 64; faster at m=32"),
        ("-+FF", 32, "fused is faster from m=32, but FAIL at m=64 to 128; slower at m=16"),
        ("-=+", 64, "fused is faster from m=64; slower at m=16; no clear difference at m=32"),
        ("-F+s+", 64, "fused is faster from m=64, but SKIP at m=128; slower at m=16; FAIL at m=32"),
        (
            "--F",
            None,
            "no crossover: fused is never clearly faster; slower at m=16 to 32; FAIL at m=64",
        ),
    ],
)
def test_the_crossover(signs, size, text):
    [curve] = curves(reversed(sweep(signs)))
    assert (curve.crossover.size, str(curve.crossover)) == (size, text)


def test_noise_neither_moves_a_crossover_nor_makes_one():
    rng = np.random.default_rng(1)
    assert {curves(sweep("---++", rng, noise=0.1))[0].crossover.size for _ in range(20)} == {128}
    wins = [figures_of(timed(rng, 100, 100, noise=0.3)).speed_up.low > 1 for _ in range(300)]
    assert sum(wins) <= 0.04 * len(wins)


def test_two_cases_of_one_size_must_agree():
    [curve] = curves([*sweep("-++"), *sweep("--+")])
    assert str(curve.crossover) == "fused is faster from m=64; slower at m=16; no clear difference at m=32"


def test_cases_that_differ_in_anything_else_are_on_other_curves():
    rng = np.random.default_rng(0)
    others = [{}, {"n": 1024}, {"dtype": "bf16"}, {"bias": "1"}]
    records = [point(rng, m, form=form(m, **other)) for other in others for m in (16, 32, 64)]
    found = curves([*records, *sweep("+++", world_size=4), *sweep("+++", op="other")])
    assert [(curve.axis, len(curve.points)) for curve in found] == [("m", 3)] * 6
    assert found[3].conditions == "k=1024 n=512 fp16 bias=1, 2 ranks"


def test_a_large_grid_has_curves_along_both_sizes():
    rng = np.random.default_rng(0)
    found = curves(point(rng, m, form=form(m, n)) for m in range(1, 5) for n in range(1, 6))
    assert [curve.axis for curve in found] == ["m"] * 5 + ["n"] * 4


def test_one_size_untimed_cases_and_other_scenes_make_no_curve():
    assert curves(sweep("+")) == curves(sweep("sF")) == curves(sweep("++", purpose="precision")) == []


def test_a_curve_spans_shards_but_not_chips_and_has_its_baseline(tmp_path, capsys):
    before = samples.stored_run(tmp_path, sweep("-+++"), chip="910B")
    tonight = sweep("---+")
    runs = [samples.stored_run(tmp_path, tonight[part::2], chip="910B", shard=(part, 2)) for part in (0, 1)]
    runs.append(samples.stored_run(tmp_path, sweep("++"), chip="910D"))
    (first, _), (second, _) = merge(runs, [before]).curves
    assert (first.crossover.size, first.baseline_crossover.size) == (128, 32)
    assert (second.crossover.size, second.baseline_crossover) == (16, None)
    output = call(
        capsys, "report", *(run.folder for run in runs), "--baseline", before.folder, "--out", tmp_path
    )[1]
    assert "faster from m=128" in output and "in the baseline: fused is faster from m=32" in output


@pytest.mark.parametrize(
    ("text", "values"),
    [("16..128", "16 32 64 128"), ("1,16..100", "1 16 32 64 100"), ("3..3", "3"), ("../a..b", "../a..b")],
)
def test_a_range_doubles(text, values):
    assert [each["m"] for each in combinations([f"m={text}"])] == values.split()


@pytest.mark.parametrize("text", ["0..8", "64..16", "-4..4"])
def test_a_range_that_cannot_double_is_refused(text):
    with pytest.raises(InputError, match="a range doubles"):
        combinations([f"m={text}"])


def test_a_range_of_any_operator_is_one_curve():
    rng = np.random.default_rng(0)
    for op in operators().values():
        axis = next(name for name in ("m", "bs", "tokens", *op.sizes) if name in op.sizes)
        cases = assigned_cases(op, combinations([f"{axis}=16..64"]), 2, print)
        forms = [place(parse(op, case), 2).form for case in cases]
        [curve] = curves(point(rng, 1, form=each) for each in forms)
        assert (curve.axis, len(curve.points), bool(forms[0].dtypes)) == (axis, 3, True), op.name


def test_a_cell_that_is_no_parameter_still_tells_cases_apart():
    op = operators()[OP]
    cases = assigned_cases(op, combinations(["data=uniform,normal", "seed=1", "bias=1"]), 2, print)
    assert [place(parse(op, case), 2).form.options for case in cases] == [
        {"bias": "1"},
        {"bias": "1", "data": "normal"},
    ]


def test_the_limit_reaches_its_own_csv_file_and_the_workbook(tmp_path, capsys):
    book = tmp_path / f"{OP}.xlsx"
    write_workbook(book, {"Sheet1": [row(f"case_{number}", 8) for number in (1, 2, 3)]}, operators()[OP])
    timings = [samples.timing(100, 150), samples.timing(200, 150, compute_us=30), samples.timing(valid=False)]
    records = [
        samples.record(number, timing=timing, workbook=str(book), fingerprint=case.fingerprint, form=form(8))
        for number, (timing, case) in enumerate(zip(timings, read_rows(book, "Sheet1"), strict=True), 1)
    ]
    samples.stored_run(tmp_path, records)
    header, *rows = rows_of(tmp_path / f"{OP}_overlap.csv")
    wanted = [header.index(name) for name in ("sizes", "limit_us", "limit_share", "bound_by")]
    assert [[cells[index] for index in wanted] for cells in rows] == [
        ["m=8 k=1024 n=512", "90.0", "0.9", "compute"],
        ["m=8 k=1024 n=512", "60.0", "0.3", "communication"],
    ]
    assert call(capsys, "report", tmp_path, "--xlsx-out", tmp_path / "copy.xlsx")[0] == 0
    cells = [line[-3:] for line in load_workbook(tmp_path / "copy.xlsx")["Sheet1"].values]
    assert cells[1:] == [(90, 0.9, "compute"), (60, 0.3, "communication"), (None, None, None)]
