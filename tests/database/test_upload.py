import shutil
import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa

from mc2_harness.results.database.connection import Database
from mc2_harness.results.database.upload import upload
from mc2_harness.results.record import Margin, Status
from tests.mariadb import url_at
from tests.results.samples import record, stored_run, writer

NAMES = [
    "<script>",
    "'; DROP TABLE mc2_runs; --",
    '=1+1"',
    "用例😀",
    "Case",
    "case",
    "%s :x \\",
    "长" * 30000,
]


def test_the_latest_run_goes_to_a_local_file(tmp_path, cli, query):
    stored_run(tmp_path / "out", [record(1)])
    latest = stored_run(tmp_path / "out", [record(1), record(2)])
    assert "uploaded" in cli("upload", "--out", "out")
    assert query("SELECT id FROM mc2_runs", "sqlite:///out/mc2_results.db") == [(latest.info.id,)]


def test_names_stay_text_and_a_second_upload_adds_nothing(url, tmp_path, cli, query):
    run = stored_run(tmp_path, [record(n, case_name=name) for n, name in enumerate(NAMES)])
    cli("upload", run.info.id)
    assert "already there" in cli("upload", run.folder)
    assert query("SELECT case_name FROM mc2_results ORDER BY position") == [(name,) for name in NAMES]
    assert query("SELECT COUNT(*) FROM mc2_results WHERE case_name = 'case'") == [(1,)]


def test_a_resumed_run_is_updated_but_never_rolled_back(url, tmp_path, cli, query):
    run = stored_run(tmp_path, [record(1), record(2, Status.CRASH)])
    shutil.copytree(run.folder, tmp_path / "old")
    cli("upload")
    with writer(tmp_path, resume=True) as resumed:
        resumed.append(record(2))
    assert "unfinished): updated" in cli("upload")
    assert "already there" in cli("upload", "old")
    assert query("SELECT status, attempt FROM mc2_results ORDER BY position") == [("PASS", 1), ("FLAKY", 2)]


def test_concurrent_uploads_to_a_new_database_store_each_run_once(url, tmp_path, query):
    runs = [stored_run(tmp_path, [record(n) for n in range(20)]) for _ in range(2)]
    with ThreadPoolExecutor(6) as pool:
        outcomes = list(pool.map(lambda run: upload(run, Database(url, tmp_path)), runs * 3))
    assert outcomes.count("uploaded") == 2
    assert query("SELECT COUNT(*) FROM mc2_results") == [(40,)]


def test_a_failed_upload_stores_none_of_the_run(url, tmp_path, cli, query):
    stored_run(tmp_path, [])
    cli("upload")
    query("CREATE UNIQUE INDEX one_each ON mc2_results (case_number)")
    stored_run(tmp_path, [record(1), record(1, sheet="Sheet2")])
    assert "Nothing is lost" in cli("upload", status=2)
    assert query("SELECT COUNT(*) FROM mc2_runs UNION ALL SELECT COUNT(*) FROM mc2_results") == [(1,), (0,)]


def test_a_server_that_is_down_or_refuses_is_reported_without_the_password(mysql_url, tmp_path, cli):
    stored_run(tmp_path, [record(1)])
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = cli("upload", "--db", url_at(closed.getsockname()[1]) + "/night", status=2)
    refused = cli("upload", "--db", url_at(sa.make_url(mysql_url).port, "s3cret") + "/night", status=2)
    assert "Can't connect" in down and "Nothing is lost" in down and "Access denied" in refused
    stored = cli("upload", "--db", mysql_url)
    assert "uploaded" in stored and "s3cret" not in down + refused + stored


@pytest.mark.parametrize(
    "words",
    [
        ["--db", "mysql://me:s3cret/db"],
        ["--db", "mysql://me:a@s3cret@127.0.0.1/db"],
        ["--db", "me:s3cret@127.0.0.1/db"],
        ["--db", "oracle://me:s3cret@127.0.0.1/db"],
        ["--db", "mysql://me@127.0.0.1/db?pwd=s3cret"],
        ["--db", "sqlite://"],
        ["--db", ""],
        ["mysql://me:s3cret@127.0.0.1/db"],
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(words, cli):
    output = cli("upload", *words, status=2)
    assert "URL" in output and "s3cret" not in output


def test_a_newer_schema_is_refused(url, tmp_path, cli, query):
    stored_run(tmp_path, [record(1)])
    cli("upload")
    query("UPDATE mc2_schema SET version = 3")
    assert "schema version 3" in cli("upload", status=2)
    assert "schema version 3" in cli("history", status=2)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_database_is_read_as_it_is_and_migrated_by_an_upload(tmp_path, cli, query, version):
    with closing(sqlite3.connect("mc2_results.db")) as database:
        database.executescript(Path(__file__).with_name(f"schema_v{version}.sql").read_text())
    rows, content = query("SELECT * FROM mc2_results"), Path("mc2_results.db").read_bytes()
    assert "FAIL (bias) since run second" in cli("history", "--html", "trends.html")
    assert Path("mc2_results.db").read_bytes() == content
    stored_run(tmp_path, [record(1, margin=Margin(worst_units=1.5))])
    assert "uploaded" in cli("upload")
    *kept, added = query("SELECT * FROM mc2_results")
    assert [row[: len(rows[0])] for row in kept] == rows
    assert (added.worst_units, query("SELECT version FROM mc2_schema")) == (1.5, [(2,)])


def test_a_migration_that_was_cut_short_is_finished(url, tmp_path, cli, query):
    stored_run(tmp_path, [record(1)])
    cli("upload")
    query("UPDATE mc2_schema SET version = 1")
    for column in ("worst_units", "shape"):
        query(f"ALTER TABLE mc2_results DROP COLUMN {column}")
    assert "Failing: 0 of 1" in cli("history")
    stored_run(tmp_path, [record(1, margin=Margin(worst_units=1.5))])
    cli("upload")
    assert query("SELECT worst_units FROM mc2_results ORDER BY run") == [(None,), (1.5,)]
    assert query("SELECT version FROM mc2_schema") == [(2,)]


def test_a_run_resumed_with_fewer_rows_is_updated(tmp_path, cli, query):
    kept = stored_run(tmp_path, [record(1), record(2), record(3)]).records[0]
    cli("upload")
    with writer(tmp_path, resume=True) as resumed:
        resumed.follow_rows({(kept.workbook, kept.sheet, 1): (kept.case_name, kept.repro)})
        resumed.write_plan([kept])
        resumed.append(record(1, Status.FAIL))
    assert "updated" in cli("upload")
    assert query("SELECT status FROM mc2_results", "sqlite:///mc2_results.db") == [("FAIL",)]
