import secrets
from pathlib import Path

import pytest

from mc2_harness.cli.main import main
from mc2_harness.results.database.connection import Database
from tests.mariadb import running_mariadb


@pytest.fixture(autouse=True)
def no_configured_database(monkeypatch, tmp_path):
    monkeypatch.delenv("MC2_DB_URL", raising=False)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "cann"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def mariadb(tmp_path_factory):
    with running_mariadb(tmp_path_factory.mktemp("mariadb")) as url:
        yield url


@pytest.fixture
def mysql_url(mariadb, query):
    """An empty database whose defaults neither hold Chinese nor tell case apart."""
    name = f"night_{secrets.token_hex(4)}"
    query(f"CREATE DATABASE {name} CHARACTER SET latin1", url=f"{mariadb}/mysql")
    return f"{mariadb}/{name}"


@pytest.fixture(params=["sqlite", "mysql"])
def url(request, tmp_path, monkeypatch):
    chosen = (
        f"sqlite:///{tmp_path}/r.db" if request.param == "sqlite" else request.getfixturevalue("mysql_url")
    )
    monkeypatch.setenv("MC2_DB_URL", chosen)
    return chosen


@pytest.fixture
def query():
    def execute(statement, url=None):
        with Database(url, Path()).reading() as connection:
            result = connection.exec_driver_sql(statement)
            return result.all() if result.returns_rows else None

    return execute


@pytest.fixture
def cli(capsys):
    def call(*words, status=0):
        exit_status = main([str(word) for word in words])
        output = "".join(capsys.readouterr())
        assert exit_status == status, output
        return output

    return call
