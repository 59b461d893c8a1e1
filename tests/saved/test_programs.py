"""The C++ golden against every Python golden, and the runner over the stand-in libraries."""

import subprocess
from itertools import islice

import pytest

from mc2_harness.cases.case import Case
from mc2_harness.tools.generate.draws import Draws, named_apart
from mc2_harness.tools.generate.scope import Scope
from op_class.parts.modes import Mode
from op_class.registry import operators
from tests.operators.established_rows import ROWS, numbered, write
from tests.operators.optional_parts import with_cpp_golden
from tests.saved.benches import ALL_REDUCE, Bench, case, not_passed
from tests.standin.machine import Fault, StandIn

pytestmark = pytest.mark.slow

CASE_MB = 0.1


def modes(op, ranks, chips=()):
    """Enough rows to have each value of the operator's longest option, with the others varied."""
    operator = operators()[op]
    count = max(6, *map(len, operator.options.values()))
    rows = islice(Draws(operator, Scope(CASE_MB, ranks, chips)).pairs(), count)
    return [(op, cells) for cells in named_apart(list(rows))]


def test_unit_tests_under_the_sanitizers(sanitized, tmp_path):
    done = subprocess.run([sanitized / "mc2_tests", tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.fixture(scope="module")
def every_operator(tmp_path_factory, programs):
    cases = [each for op in with_cpp_golden() for each in modes(op, 4)]
    bench = Bench(tmp_path_factory.mktemp("goldens"), cases, programs, ranks=4)
    assert not not_passed(bench.run("aclnn_golden"))
    return bench, bench.run("aclnn")


@pytest.mark.parametrize("op", with_cpp_golden())
def test_the_two_goldens_agree(every_operator, op):
    records = {name: record for name, record in every_operator[1].items() if record.op == op}
    assert records
    assert not not_passed(records)


def test_every_family_under_the_sanitizers(every_operator, sanitized, tmp_path):
    bench, records = every_operator
    for name in {record.op: name for name, record in reversed(records.items())}.values():
        command = [sanitized / "mc2_golden", "--bin_path", bench.file(name), "--results", tmp_path]
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, ""), name


@pytest.fixture(scope="module")
def on_npu(tmp_path_factory, sanitized):
    faults = (
        Fault(ALL_REDUCE, "wrong", rank=1, shape=(17, 256)),
        Fault(ALL_REDUCE, 161002, rank=1, shape=(18, 256)),
    )
    standin = StandIn(tmp_path_factory.mktemp("910B"), faults=faults)
    cases = [
        case("right", transposed=True, bias=True, batch=2, dtype="bf16"),
        case("wrong", m=17),
        case("refused", m=18),
        case("packed", "aclnnMatmulReduceScatterV2", mode=Mode.of(dtype="int8", out="fp16", scale="int64")),
    ]
    environment = standin.environment() | {"ASAN_OPTIONS": "detect_leaks=0"}
    bench = Bench(standin.folder, cases, sanitized, environment=environment)
    assert not not_passed(bench.run("aclnn_golden"))
    assert not standin.calls(ALL_REDUCE)
    return standin, bench, bench.run("aclnn")


def test_the_runner_describes_its_arguments(on_npu):
    standin, _, records = on_npu
    assert (records["right"].status, records["right"].device) == ("PASS", "npu")
    [call] = [call for call in standin.calls(ALL_REDUCE, rank=1) if call["bias"]]
    assert call["x2"] == {"dtype": "bfloat16", "shape": [256, 24], "strides": [1, 256], "format": "ND"}


def test_the_runner_describes_a_packed_scale_as_torch_npu_does(on_npu):
    standin, _, records = on_npu
    [call] = standin.calls("aclnnMatmulReduceScatterV2")
    assert (records["packed"].status, call["x2_scale"]["dtype"]) == ("PASS", "int64")


def test_a_wrong_or_refusing_kernel_does_not_pass(on_npu):
    records = on_npu[2]
    assert (records["wrong"].status, records["wrong"].ranks) == ("FAIL", [1])
    assert records["refused"].status == "ERROR"
    assert "161002" in records["refused"].message


@pytest.mark.parametrize("variable", ["ASCEND_CUSTOM_OPP_PATH", "ASCEND_OPP_PATH"])
def test_a_broken_custom_package_is_not_passed_over(on_npu, sanitized, tmp_path, variable):
    bench, package = on_npu[1], tmp_path / "vendors" / "mine"
    (package / "op_api/lib").mkdir(parents=True)
    (package / "op_api/lib/libcust_opapi.so").write_text("half a build")
    (package.parent / "config.ini").write_text("load_priority=absent,mine\n")
    environment = bench.environment | {variable: str(package if "CUSTOM" in variable else tmp_path)}
    command = [sanitized / "mc2_aclnn_runner", "--bin_path", bench.file("right"), "--results", tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "libcust_opapi.so" in done.stderr


def test_the_golden_does_not_pass_for_an_npu(on_npu):
    bench, first_case = on_npu[1], ("--xlsx", f"books/{ALL_REDUCE}.xlsx", "--cases", 1)
    assert bench.run("aclnn", "--device", "cpu", *first_case)["right"].status == "PASS"
    assert "computed on the cpu device" in not_passed(bench.run("compare", *first_case))["right"]


def test_arguments_that_were_saved_for_another_chip_are_an_error(tmp_path, programs):
    cases = [case("other_chip", "aclnnMatmulReduceScatterV2")]
    bench = Bench(tmp_path, cases, programs, environment=StandIn(tmp_path, "910D").environment())
    assert not not_passed(bench.run("aclnn_golden", "--device", "cpu"))
    assert "saved for another chip" in not_passed(bench.run("aclnn"))["other_chip"]


def _last_chip(op):
    return max(operators()[op].chips)


@pytest.mark.parametrize(("chip", "symbols"), [("910B", 2), ("910C", 2), ("910D", 19)])
def test_the_runner_calls_each_operators_own_symbol(tmp_path, programs, chip, symbols):
    standin = StandIn(tmp_path, chip)
    ranks = 4 if chip == "910C" else 2  # its operator needs two groups of two
    ops = [op for op in with_cpp_golden() if _last_chip(op) == chip]
    cases = [(op, modes(op, ranks, [chip])[-1][1] | {"is_nz": 0}) for op in ops]
    bench = Bench(tmp_path, cases, programs, ranks, standin.environment())
    assert not not_passed(bench.run("aclnn_golden", "--device", "cpu", "--soc", chip))
    records = bench.run("aclnn")
    skipped = {
        name: f"SKIP {each.message}" for name, each in records.items() if "C signature" in each.message
    }
    assert not_passed(records) == skipped
    called = {record.symbol for name, record in records.items() if name not in skipped}
    assert {call["symbol"] for call in standin.calls() if call["symbol"].startswith("aclnn")} == called
    assert len(called) == symbols


@pytest.mark.parametrize(("chip", "symbols"), [("910B", 10), ("910D", 6)])
def test_the_runner_takes_rows_in_the_established_columns(tmp_path, programs, chip, symbols):
    """They have a double, negative numbers, a residual that changes, and scales in both layouts."""
    scope = Scope(chips=[chip])
    for op in ROWS:
        if rows := [row for row in numbered(op) if scope.allows(operators()[op].from_row(Case.of(row)))]:
            write(tmp_path / "books" / f"{op}.xlsx", rows)
    bench = Bench(tmp_path, [], programs, 2, StandIn(tmp_path, chip).environment())
    assert not not_passed(bench.run("aclnn_golden", "--device", "cpu", "--soc", chip))
    records = bench.run("aclnn")
    assert not not_passed(records)
    assert len({record.symbol for record in records.values()}) == symbols
