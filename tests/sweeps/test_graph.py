import pytest

from tests.sweeps.books import KERNELS, book, case, deed, plain_cases
from tests.tool import launch, statuses

pytestmark = pytest.mark.slow

# More shapes than dynamo compiles for one function.
LEGAL = [*plain_cases(10), case("dynamic", graph_type=2), case("other_type", graph_type="static")]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graph")
    rows = [deed("graph_break"), *LEGAL, *map(deed, ("slow_compilation", "steadily_wrong", "hang_in_graph"))]
    flags = ["--scene", "one_hccl_graph", "--world_size", 2, "--kernels", KERNELS, "--timeout", 3]
    return launch(folder, "--xlsx", book(folder, rows), *flags).records


def test_case_after_case_compiles(compiled):
    assert {compiled[row["case_name"]].status for row in LEGAL} == {"PASS"}


def test_a_graph_break_is_an_error(compiled):
    record = compiled["graph_break"]
    assert record.status == "ERROR"
    assert "in phase 'compiling'" in record.message and "graph_break" in record.message


def test_a_compiled_kernel_is_judged(compiled):
    assert compiled["steadily_wrong"].status == "FAIL"


def test_compilation_is_neither_timed_out_nor_device_time(compiled):
    record = compiled["slow_compilation"]
    assert record.status == "PASS"
    assert 0 < record.seconds.device < record.seconds.total - 4


def test_the_first_run_of_a_graph_is_on_the_clock(compiled):
    record = compiled["hang_in_graph"]
    assert record.status == "TIMEOUT" and "within 3 s in phase 'fused'" in record.message


@pytest.mark.parametrize("scene", ["graph", "mc2_save_graph", "dfx_graph"])
def test_a_disabled_compiler_is_never_a_pass(tmp_path, scene):
    path = book(tmp_path, [case("legal"), case("illegal", expect_error="graph")])
    run = launch(tmp_path, "--xlsx", path, "--scene", scene, "--world_size", 2, TORCHDYNAMO_DISABLE="1")
    assert statuses(run.records) == {"legal": "ERROR", "illegal": "ERROR"}
    assert "TORCHDYNAMO_DISABLE" in run.records["legal"].message
