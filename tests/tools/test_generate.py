import hashlib
import json
from itertools import combinations, product

import pytest

from mc2_harness.cases.case import Case
from mc2_harness.cases.values import DATA_KINDS
from mc2_harness.cases.workbook import read_rows
from mc2_harness.op_interface.extras import class_extras_of
from mc2_harness.op_interface.limits import Target
from mc2_harness.op_interface.objections import objections
from mc2_harness.op_interface.placement import placed, ranks_wanted, validate
from mc2_harness.op_interface.points import WORLD_SIZES
from mc2_harness.op_interface.space import Example, Size
from mc2_harness.op_interface.tracing import traits_of
from mc2_harness.tools.generate.axes import axes_of
from mc2_harness.tools.generate.draws import Draws, generate, landmarks
from mc2_harness.tools.generate.scope import Scope
from tests.golden import plugin_ops
from tests.points import row_of
from tests.tool import call
from tests.tools.subjects import ALL_REDUCE, OPERATORS

REDUCE_SCATTER = OPERATORS["aclnnMatmulReduceScatter"]


def points(op, cases):
    return [placed(op.from_row(Case.of(case)), 8).point() for case in cases]


def test_a_row_fills_in_what_its_point_leaves_out():
    row = row_of(REDUCE_SCATTER, {"n": 5, "dtype": "bf16"}, seed=3)
    assert (row.name, row.cells["world_size"], row.cells["seed"]) == ("mrs_bf16_m16_k256_n5", None, 3)
    assert row.cells["input_tensor_shape"] == "[[16,256],[256,5]]"
    row = row_of(REDUCE_SCATTER, Example("odd", {"ranks": 4}, {"is_trans_b": 7}))
    assert (row.name, row.cells["world_size"], row.cells["is_trans_b"]) == ("mrs_odd", 4, 7)
    assert row.cells["input_tensor_shape"] == "[[4,256],[256,1]]"


def test_landmarks_lie_around_tiles_and_at_primes():
    assert {1, 127, 128, 129, 331, 4097} <= set(landmarks(Size(), 8))
    assert landmarks(Size(100, 200, multiple=8, divides_by_ranks=True), 2) == [112, 128, 144]


def test_the_first_cases_hold_every_pair_of_options():
    cases = list(Draws(ALL_REDUCE, Scope()).pairs())
    assert len(cases) < 12
    for first, second in combinations(ALL_REDUCE.options, 2):
        found = {(point[first], point[second]) for point in points(ALL_REDUCE, cases)}
        assert found == set(product(ALL_REDUCE.options[first], ALL_REDUCE.options[second]))


def test_sizes_reach_their_limits():
    assert {256, 65534} <= {
        point["k"] for point in points(REDUCE_SCATTER, generate(REDUCE_SCATTER, 24, Scope()))
    }
    assert 0 in {point["m"] for point in points(ALL_REDUCE, generate(ALL_REDUCE, 32, Scope()))}


def test_the_draws_are_frozen_and_follow_the_seed():
    def digest(seed):
        return hashlib.md5(json.dumps(generate(REDUCE_SCATTER, 30, Scope(), seed)).encode()).hexdigest()

    assert digest(1) == "5e3853fdd3532ec2532bbb87b02e6a58" != digest(2)


@pytest.mark.parametrize("op", OPERATORS.values(), ids=OPERATORS)
@pytest.mark.slow
def test_generated_rows_fit_the_limits_and_the_budget_on_any_ranks(op):
    cases = generate(op, 20, Scope(budget_mb=2), seed=5)
    budget = max(2, class_extras_of(op).least_budget_mb) * 2**20
    assert len({case["case_name"] for case in cases}) == 20
    for case in cases:
        row = op.from_row(Case.of(case))
        for ranks in [ranks_wanted(row)] if ranks_wanted(row) else WORLD_SIZES:
            operator = placed(row, ranks)
            validate(operator)
            assert not objections(operator, Target()) and traits_of(operator).workload.input_bytes <= budget


def test_the_command_writes_a_workbook_and_spares_an_existing_one(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    words = ["generate", ALL_REDUCE.name, "--world_size", 4, "--soc", "910b", "--count"]
    book = tmp_path / "aclnnMatmulAllReduce.generated.xlsx"
    assert call(capsys, *words, 7)[0] == 0
    status, output = call(capsys, *words, 2)
    assert status == 2 and "exists" in output
    assert [row.cells["world_size"] for row in read_rows(book, None)] == [4] * 7
    assert call(capsys, *words, 2, "--force")[0] == 0 and len(read_rows(book, None)) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["aclnnMatmulAllReduc"], "Did you mean aclnnMatmulAllReduce?"),
        ([ALL_REDUCE.name, "--count", 10**9], "a sheet holds 1 to 99,999"),
        ([ALL_REDUCE.name, "--budget", "nan"], "positive number"),
        ([ALL_REDUCE.name, "--xlsx-out", "mine.xlsx"], "named after its operator"),
        ([ALL_REDUCE.name, "--soc", "910C"], "not documented for 910C"),
        ([ALL_REDUCE.name, "--world_size", 3], "not documented for 3 ranks"),
        pytest.param([REDUCE_SCATTER.name, "--budget", 1e-4], "found no legal case", marks=pytest.mark.slow),
    ],
)
def test_bad_requests_are_refused(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    status, output = call(capsys, "generate", *words)
    assert status == 2 and message in output and not list(tmp_path.iterdir())


def test_a_changed_copy_of_a_row_forgets_its_cached_tensors():
    operator = ALL_REDUCE.from_row(row_of(ALL_REDUCE, {"k": 3, "n": 5}))
    assert operator.x2.shape == (3, 5)
    assert operator.model_copy(update={"is_trans_b": True}).x2.shape == (5, 3)


def test_generated_cases_hold_the_triggers():
    cases = generate(ALL_REDUCE, 30, Scope())
    found = [(case.get("data"), point) for case, point in zip(cases, points(ALL_REDUCE, cases), strict=True)]
    crossed = {(data, point["dtype"]) for data, point in found}
    assert set(product(DATA_KINDS[1:], ("fp16", "bf16"))) <= crossed
    one_row = [point for _, point in found if (point["m"], point["batch"]) == (1, None) and point["k"] > 4096]
    assert {point["dtype"] for point in one_row} == {"fp16", "bf16"}
    rows = sorted(point["m"] * (point["batch"] or 1) for _, point in found)
    assert [count.bit_length() for count in rows[-3:]] == [15, 16, 17]


def test_the_meaning_of_a_size_comes_from_the_inputs_and_not_from_its_name():
    def axes(op):
        return {name: axis.name for name, axis in axes_of(op).sizes.items()}

    assert axes(OPERATORS["EngramFetch"]) == {"entries": "ROWS", "hidden": "COLUMNS", "tokens": "ROWS"}
    routed = {"m": "ROWS", "e": "OTHER", "k": "DEPTH", "n": "COLUMNS", "k2": "DEPTH", "n2": "COLUMNS"}
    assert axes(OPERATORS["aclnnAlltoAllvGroupedMatMul"]) == routed
    assert axes(plugin_ops.Softmax) == {"m": "ROWS", "k": "DEPTH", "n": "COLUMNS"}
    assert axes_of(ALL_REDUCE).batch_options == ("batch",)
