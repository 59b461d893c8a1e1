"""The graph, determinism and DFX scenes through the real torch_npu, over the stand-in libraries."""

from pathlib import Path

import pytest

from op_class.parts.modes import Mode
from tests.namespaces import network_hosts
from tests.npu.sweeps import row, sweep, tensor
from tests.operators.established_rows import ROWS, numbered
from tests.operators.quant_rows import SHARE, SUM, V4, WEIGHT
from tests.operators.routing_rows import FETCH, GRADIENT, GROUPED
from tests.standin.machine import Fault, StandIn
from tests.sweeps.books import ALL_REDUCE, GATHER, SCATTER, book, case
from tests.tool import records_in, rows_of, start, statuses

pytestmark = pytest.mark.slow

QUANT = "aclnnQuantMatmulAllReduce"
SIZES = {"m": 6, "k": 256, "n": 24}
FP4 = {"dtype": "fp4_e2m1", "out": "fp16", "blocking": "mx", "transposed": True}
QUANTISED_EXCHANGES = [op for op in ROWS if "Quant" in op and "Allto" in op]
LATE_LOGS = Path(__file__).with_name("late_logs.py")


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    rows = [
        row(ALL_REDUCE, "static", **SIZES, transposed=True, bias=True),
        row(QUANT, "nz", **SIZES, nz=True),
        row(GATHER, "dynamic", {"graph_type": 2}, **SIZES, gather_output=True),
        row(SCATTER, "dynamic_transposed", {"graph_type": 2}, **SIZES, transposed=True),
        row(GROUPED, "grouped", **SIZES, groups=2),
    ]
    return sweep(StandIn(tmp_path_factory.mktemp("graph"), packages=True), rows, "--scene", "determin_graph")


@pytest.fixture(scope="module")
def compiled_on_910d(tmp_path_factory):
    wide, table = {"m": 6, "k": 256, "n": 64, "h": 1024}, {"entries": 9, "hidden": 128, "tokens": 7}
    rows = [
        row(WEIGHT, "int4", **wide, nz=True, mode=Mode.of(dtype2="int4", form="channel", transposed=True)),
        row(V4, "float4_e2m1", **wide, nz=True, mode=Mode.of(**FP4)),
        row(SUM, "sum", **wide),
        row(SHARE, "share", **wide),
        row(GRADIENT, "gradient", **table),
        row(FETCH, "fetch", **table),
        *((op, numbered(op)[-1] | {"case_name": op}) for op in QUANTISED_EXCHANGES),
    ]
    return sweep(StandIn(tmp_path_factory.mktemp("graph"), "910D", packages=True), rows, "--scene", "graph")


@pytest.mark.compat
@pytest.mark.parametrize(
    ("name", "operator", "dynamic"),
    [
        ("static", "MatmulAllReduce", False),
        ("dynamic", "AllGatherMatmul", True),
        ("dynamic_transposed", "MatmulReduceScatter", True),
    ],
)
def test_torchair_converts_each_case_once(compiled, name, operator, dynamic):
    assert compiled.record(name).status == "PASS", compiled.record(name).message
    [graph] = compiled.calls(name, "GeGraph")
    assert graph["dynamic"] == dynamic and operator in [each["type"] for each in graph["operators"]]


def test_a_weight_is_transposed_inside_the_graph(compiled):
    [graph] = compiled.calls("static", "GeGraph")
    assert "Transpose" in [each["type"] for each in graph["operators"]]
    compiled.assert_passed_through("static", ALL_REDUCE, x2=tensor("float16", 256, 24, transposed=True))


def test_a_weight_enters_the_graph_in_the_nz_layout(compiled):
    compiled.assert_passed_through("nz", QUANT, x2=tensor("int8", 256, 24, layout="NZ"))


@pytest.mark.parametrize(("dtype", "symbol"), [("int4", WEIGHT), ("float4_e2m1", V4)])
def test_a_4_bit_weight_enters_in_tiles_of_its_packed_bytes(compiled_on_910d, dtype, symbol):
    compiled_on_910d.assert_passed_through(
        dtype, symbol, x2=tensor(dtype, 256, 64, transposed=True, layout="NZ")
    )


def test_only_the_entries_that_no_graph_can_hold_are_skipped(compiled, compiled_on_910d):
    for record in (compiled.record("grouped"), *map(compiled_on_910d.record, ("sum", "gradient"))):
        assert record.status == "SKIP" and "cannot be traced into a graph" in record.message, record
    for name in ("share", "fetch", *QUANTISED_EXCHANGES):
        assert compiled_on_910d.record(name).status == "PASS", compiled_on_910d.record(name).message
        assert compiled_on_910d.calls(name, "GeGraph")


def test_hccl_is_deterministic_and_gets_nothing_else_that_was_not_asked_for(compiled):
    environment = compiled.run.info.environment
    assert environment["HCCL_DETERMINISTIC"] == "true"
    assert environment.keys() == {"HCCL_DETERMINISTIC", "HCCL_EXEC_TIMEOUT"}


def test_each_dfx_case_gets_its_own_log_lines_from_both_servers(tmp_path):
    faults = (
        Fault(ALL_REDUCE, 161002, shape=(10, 256)),
        Fault(ALL_REDUCE, 561002, shape=(12, 256)),
        Fault(ALL_REDUCE, 207001, shape=(14, 256)),
    )
    rows = [case("arguments", 10), case("tiling", 12, expect_error="errno[561002]"), case("accepted")]
    rows += [case("environment", 14)]
    folders, runs = [tmp_path / "first", tmp_path / "second"], []
    with network_hosts(2) as hosts:
        for index, folder in enumerate(folders):
            environment = StandIn(tmp_path / "npu", faults=faults).environment()
            del environment["ASCEND_PROCESS_LOG_PATH"]
            words = [
                "--xlsx",
                book(folder, rows, sheet="exception"),
                "--scene",
                "dfx",
                "--kernels",
                LATE_LOGS,
            ]
            words += ["--server_num", 2, "--server_index", index, "--dev_num", 1]
            words += ["--master_ip", hosts[0].address]
            runs.append(start(folder, *words, host=hosts[index], env=environment))
        assert [run.wait().status for run in runs] == [1, 1]
    assert list(statuses(records_in(folders[0])).values()) == ["PASS", "PASS", "FAIL", "ERROR"]
    logged = {name: cells for name, *cells in rows_of(folders[0] / f"dfx_{ALL_REDUCE}_result.csv")}
    assert logged["accepted"] == ["", ""]
    for name, code, m in (("arguments", 161002, 10), ("tiling", 561002, 12)):
        plog, device = logged[name]
        assert f"error code is {code}" in plog and plog.count("errno[") == plog.count(f"errno[{code}]") == 2
        assert [line.endswith(f"m={m}") for line in device.splitlines()] == [True, True]
        assert all(str(folder / "log") in cell for folder in folders for cell in (plog, device))


def test_an_interrupt_keeps_the_dfx_cases_that_wait_for_their_logs(tmp_path):
    standin = StandIn(tmp_path, faults=(Fault(ALL_REDUCE, 161002, shape=(10, 256)),))
    path = book(tmp_path, [case("refused", 10), case("interrupts", 99)], sheet="exception")
    earlier = tmp_path / "log" / "plog-1_1.log"
    earlier.parent.mkdir()
    earlier.touch()
    words = ["--xlsx", path, "--scene", "dfx", "--kernels", LATE_LOGS, "--world_size", 1]
    run = start(tmp_path, *words, env=standin.environment())
    (tmp_path / "leader").write_text(str(run.process.pid))
    status = run.wait().status
    [record] = records_in(tmp_path).values()
    assert (status, record.status, len(record.refusal.plog_errors)) == (130, "PASS", 1)
    assert earlier.exists()
