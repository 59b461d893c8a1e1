"""Opens the database, and keeps its password out of every message."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa

from mc2_harness.errors import InputError

URL_VARIABLE = "MC2_DB_URL"
DEFAULT_FILE = "mc2_results.db"
_LOCK_SECONDS = 120
_CONNECT_SECONDS = 10
_URL_FORMS = (
    "write sqlite:///FILE or mysql://USER:PASSWORD@HOST:PORT/DATABASE, with an @ in the password as %40"
)


class Database:
    def __init__(self, url: str | None, out: Path) -> None:
        """With no URL, takes the one in the environment, or else a SQLite file in `out`."""
        text = os.environ.get(URL_VARIABLE) or None if url is None else url
        self.url = sa.URL.create("sqlite", database=str(out / DEFAULT_FILE)) if text is None else _parse(text)
        self._is_file = self.url.drivername == "sqlite"

    def __str__(self) -> str:
        if self._is_file:
            return str(self.url.database)
        return str(sa.URL.create("mysql", host=self.url.host, port=self.url.port, database=self.url.database))

    @property
    def is_absent(self) -> bool:
        """Whether it is a file that connecting would create."""
        return self._is_file and not Path(str(self)).exists()

    @contextmanager
    def reading(self, advice: str = "") -> Iterator[sa.Connection]:
        try:
            with self._engine().begin() as connection:
                yield connection
        except sa.exc.SQLAlchemyError as error:
            cause = " ".join(map(str, (getattr(error, "orig", None) or error).args))
            if self.url.password:
                cause = cause.replace(self.url.password, "***")
            raise InputError(f"cannot use the database {self}: {cause}.{advice}") from None

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """One transaction, during which other uploads wait."""
        with self.reading(" Nothing is lost: the results stay on disk, so upload them again later.") as link:
            if self._is_file:
                link.exec_driver_sql("BEGIN IMMEDIATE")
            # Unlike a row lock, this one outlasts CREATE TABLE. Closing the connection releases it.
            elif not link.scalar(sa.select(sa.func.get_lock("mc2_test_upload", _LOCK_SECONDS))):
                raise sa.exc.TimeoutError(f"another upload has kept it locked for {_LOCK_SECONDS} s")
            yield link

    def _engine(self) -> sa.Engine:
        options = {"timeout": _LOCK_SECONDS} if self._is_file else _mysql_options(self.url)
        try:
            return sa.create_engine(self.url, poolclass=sa.NullPool, connect_args=options)
        except ImportError:
            raise InputError("MySQL needs its driver: pip install pymysql") from None


def _mysql_options(url: sa.URL) -> dict[str, object]:
    return {
        "charset": "utf8mb4",
        "connect_timeout": _CONNECT_SECONDS,
        "read_timeout": 2 * _LOCK_SECONDS,
        # The driver would encode it as Latin-1.
        "password": (url.password or "").encode(),
    }


def _parse(text: str) -> sa.URL:
    """No error quotes the text: in a malformed URL any part may be the password."""
    try:
        url = sa.make_url(text.strip())
    except (sa.exc.ArgumentError, ValueError):
        raise InputError(f"the database URL is malformed: {_URL_FORMS}") from None
    backend = url.get_backend_name()
    if backend == "sqlite" and url.database not in (None, "", ":memory:") and not url.host:
        return sa.URL.create("sqlite", database=str(Path(str(url.database)).expanduser()))
    if backend not in ("mysql", "mariadb") or not url.host or not url.database or text.count("@") > 1:
        raise InputError(f"the database URL is not of a supported form: {_URL_FORMS}")
    if unknown := set(url.query) - {"charset", "unix_socket", "ssl_ca", "ssl_cert", "ssl_key"}:
        raise InputError(
            f"the database URL has {len(unknown)} option(s) other than unix_socket, ssl_ca, ssl_cert, ssl_key"
        )
    return url.set(drivername="mysql+pymysql")
