"""--op and --set, without ranks."""

import pytest

from mc2_harness.cases.assignments import combinations
from mc2_harness.cases.workbook import read_rows
from mc2_harness.engine.config import RunConfig
from mc2_harness.engine.memory import memory_shortage
from mc2_harness.engine.planning import plan_cases
from mc2_harness.errors import InputError
from mc2_harness.op_interface.loading import load_operators
from mc2_harness.scenes.table import SCENES
from mc2_harness.tools.generate.operator_source import OperatorSource
from tests.tool import ROOT

OP = "aclnnMatmulAllReduce"
CONFIG = RunConfig(SCENES["npu"], requested_device="cpu", world_size=2)


def cases_of(*sets, op=OP, warn=pytest.fail, **more):
    return OperatorSource(op, tuple(tuple(each.split()) for each in sets), **more).cases(CONFIG, warn)


def operators_of(*sets, **more):
    planned = plan_cases(cases_of(*sets, **more), CONFIG, pytest.fail).cases
    assert [case.early_result for case in planned] == [None] * len(planned)
    return [case.operator for case in planned]


def test_only_commas_outside_brackets_and_quotes_multiply_out():
    assert combinations(["M=1,2", "r=[(0,1),(2,3)],'a,b'"]) == [
        {"m": m, "r": r} for m in "12" for r in ("[(0,1),(2,3)]", "'a,b'")
    ]


def test_each_set_is_a_product_of_parameters_and_columns():
    operators = operators_of("m=33 n=64,128 dtype=bf16,fp32", "seed=7 bias=true")
    points = [(each.point()["m"], each.point()["n"], each.point()["dtype"]) for each in operators[:4]]
    assert points == [(33, n, dtype) for n in (64, 128) for dtype in ("bf16", "fp32")]
    last = operators[4]
    assert (last.seed, last.point()["bias"]) == (7, True)
    assert all(f"{size}{last.point()[size]}" in last.case_name for size in "mkn")


def test_the_flags_of_a_case_give_that_case_again():
    for case in cases_of("m=3,5 seed=1,2 input_tensor_range=[(0,1),(-2,2)]"):
        [again] = cases_of(" ".join(case.origin.flags[3:]))
        assert (again.name, again.fingerprint) == (case.name, case.fingerprint)


@pytest.mark.parametrize("op", load_operators())
def test_every_operator_has_a_legal_case_when_no_size_is_given(op):
    [operator] = operators_of("seed=1", op=op)
    assert operator.ranks == 2


@pytest.mark.parametrize("sheet", [None, "exception"])
def test_without_set_the_cases_are_those_of_the_shipped_sheet(sheet):
    shipped = read_rows(ROOT / f"excel/{OP}.xlsx", sheet, 2, 3)
    cases = cases_of(sheets=(sheet,) if sheet else (), spans=[(2, 3)])
    assert [(c.name, c.fingerprint, c.illegal) for c in cases] == [
        (c.name, c.fingerprint, c.illegal) for c in shipped
    ]


@pytest.mark.parametrize(
    ("words", "more", "message"),
    [
        ("dtyp=fp16", {}, "Did you mean dtype"),
        ("dtype=bf61", {}, "Did you mean bf16"),
        ("bias=maybe", {}, "takes False, True"),
        ("m=many", {}, "expected a whole number"),
        ("m=1,,2", {}, "expected KEY=VALUE"),
        ("m", {}, "expected KEY=VALUE"),
        ("m=1 M=2", {}, "gives m twice"),
        ("seed=soon", {}, "--set seed: found 'soon'"),
        ("m=[1", {}, "brackets that match"),
        (" ".join(f"{key}={','.join(map(str, range(22)))}" for key in "mkn"), {}, "10,648 cases"),
        ("m=1,2", {"spans": [(3, 3)]}, "its cases are 1 to 2"),
        ("m=1", {"sheets": ["models"]}, "would do nothing"),
        ("m=1", {"op": "aclnnMatmulAllReduse"}, f"Did you mean {OP}"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_named(words, more, message):
    with pytest.raises(InputError, match=message):
        cases_of(words, **more)


def test_the_memory_estimate_counts_the_cpu_devices_own_tensors():
    # A run of this case on two ranks was measured to use 0.7 GiB.
    [operator] = operators_of("m=4096 k=64 n=4096")
    assert memory_shortage(operator, CONFIG, False, 700 << 20) and not memory_shortage(
        operator, CONFIG, False, 2**31
    )
