import subprocess
import sys
from pathlib import Path

import pytest

from mc2_harness.results.database.established_verdicts import read_verdicts
from mc2_harness.results.record import Status
from tests.results.samples import OP, record, stored_run

pytestmark = pytest.mark.slow

SUMMARY = (
    "组件 用例名 任务ID 状态 开始时间 结束时间 用例总数 执行成功数 执行失败数 已分析数 执行率 执行成功率 "
    "ips version env_type invalid pressure"
)
DETAIL = "任务ID 用例名 结束时间 version 组件 env_type 用例结果"


@pytest.mark.parametrize(
    ("rows", "succeeds"),
    [
        ("1,PASS 0,PASS", True),
        ("0,PASS 1,PASS 2,PASS 3,PASS 4,FAIL", False),
        ("0,FAIL 1,PASS 1,PASS 0,PASS", True),
        ("0,PASS 1,PASS 1,FAIL 0,PASS", False),
        ("0,PASS", False),
        ("0,PASS 3,PASS", False),
        ("0,PASS 1,PASS 2,PASS 3,PASS 0,PASS 1,PASS", False),
        ("0,PASS,out 1,PASS,out 0,PASS,mm_out 1,PASS,mm_out", True),
        ("0,FAIL,out 1,PASS,out 0,PASS,mm_out 1,PASS,mm_out", False),
        ("0,PASS,out 1,PASS,out 0,PASS,mm_out", False),
        ("""0,"('PASS',100.0)",gather_out 0,"('PASS',100.0)" 1,Pass,gather_out 1,Pass""", True),
        ("""0,"('PASS',100.0)" 1,"('FAIL',0.0,0)" """, False),
    ],
)
def test_a_case_succeeds_only_if_every_rank_passed_last_time(rows, succeeds, tmp_path):
    text = "".join(f"用例,{row}\r\n" for row in rows.split())
    Path("op_result.csv").write_text(text + ",,\r\n", "utf-8-sig")
    assert (read_verdicts("op", tmp_path).failures["用例"] is None) == succeeds


def test_the_run_record_tells_a_smaller_rerun_from_a_crash(tmp_path):
    stored_run(tmp_path, [record(1, Status.FAIL, world_size=8)])
    stored_run(tmp_path, [record(1, world_size=2)])
    assert read_verdicts(OP, tmp_path).failures == {"case_1": None}


def test_a_flaky_case_does_not_succeed(tmp_path):
    stored_run(tmp_path, [record(1, Status.FAIL), record(1)])
    assert "flaky" in read_verdicts(OP, tmp_path).failures["case_1"]


def test_the_established_call_writes_its_file_and_fills_its_tables(url, tmp_path, cli, query):
    stored_run(tmp_path, [record(1, Status.FAIL, ranks=[1], case_name="=用例"), record(2)])
    with Path("case_name.csv").open("a") as names:
        names.write("lost\r\n")
    Path("cann/compiler").mkdir(parents=True)
    Path("cann/compiler/version.info").write_text("Version=8.0\ntimestamp=20250101\n")
    assert "nothing was sent" in cli("upload", OP)
    header, *rows = Path(f"MC2_result_{OP}.csv").read_bytes().decode().splitlines(keepends=True)
    assert header.startswith("\ufeff用例名,组件,任务ID,version,状态,") and header.endswith("执行失败数\r\n")
    assert rows[0].startswith("'=用例,mc2_test,,20250101_newest,failed,")
    assert [row[-7:] for row in rows] == ["1,0,1\r\n", "1,1,0\r\n", "1,0,1\r\n"]

    charset = "CHARACTER SET utf8mb4" * url.startswith("mysql")
    for table, columns in (("op_alpha", SUMMARY), ("op_alpha_detail", DETAIL)):
        query(
            f"CREATE TABLE {table} ({', '.join(f'{name} VARCHAR(50)' for name in columns.split())}) {charset}"
        )
    assert "uploaded" in cli("upload", OP)
    assert "already there" in cli("upload", OP, 1, 0)
    totals = query("SELECT 用例名, 状态, 用例总数, 执行成功数, 执行成功率, pressure FROM op_alpha")
    assert totals == [(OP, "failed", "3", "1", "0.333", "6")]
    details = query("SELECT 用例名, 用例结果 FROM op_alpha_detail")
    assert details == [("=用例", "Fail"), ("case_2", "Pass"), ("lost", "Fail")]


def test_cpu_results_are_labelled(tmp_path, cli):
    stored_run(tmp_path, [record(1, device="cpu")], device="cpu")
    stored_run(tmp_path, [record(2, op="another", scene="cpu", device="cpu")], device="cpu")
    Path("op_cpu_result.csv").write_text("a,0,PASS\na,1,PASS\n")
    for name in (OP, "op_cpu"):
        assert "0 of 1 cases failed" in cli("upload", name)
        assert ",cpu,success," in Path(f"MC2_result_{name}.csv").read_text("utf-8")


def test_files_of_other_tools(tmp_path):
    Path("moe_a.csv").write_text("a,0,x,PASS\na,0,ep_recv_counts,FAIL\nb,0,x,FAIL\nb,1,x,PASS\n")
    Path("MC2_result_moe.csv").write_text("a,FAIL\n")
    assert read_verdicts("moe", tmp_path).failures == {"a": None, "b": "it failed in moe_a.csv"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "no result rows"), (b"a,0,PASS\na,1", "line 2"), ("用例,0,PASS".encode("gbk"), "UTF-8")],
)
def test_an_unusable_file_is_refused(content, cause, cli):
    assert "there is no op_result.csv" in cli("upload", "op", status=2)
    Path("op_result.csv").write_bytes(content)
    assert cause in cli("upload", "op", status=2)


def test_the_script_refuses_to_invent_rows(tmp_path):
    script = Path(__file__).parents[2] / "upload_result.py"
    done = subprocess.run([sys.executable, script, "mm_fuzz", "100", "2"], capture_output=True, text=True)
    assert done.returncode == 2 and "invents rows" in done.stderr
    assert not list(tmp_path.iterdir())
