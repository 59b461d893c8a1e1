"""The tables, and their version."""

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from mc2_harness.errors import InputError

SCHEMA_VERSION = 2
# The status of a case that failed and then passed within one run.
FLAKY = "FLAKY"

# MySQL's TEXT holds less than an Excel cell can, and its DATETIME drops fractions of a second.
_TEXT = sa.Text().with_variant(mysql.MEDIUMTEXT(), "mysql")
_TIME = sa.DateTime().with_variant(mysql.DATETIME(fsp=6), "mysql")

_metadata = sa.MetaData()


def _table(name: str, *columns: sa.schema.SchemaItem) -> sa.Table:
    return sa.Table(
        name, _metadata, *columns, mysql_engine="InnoDB", mysql_charset="utf8mb4", mysql_collate="utf8mb4_bin"
    )


schema = _table("mc2_schema", sa.Column("version", sa.Integer, primary_key=True, autoincrement=False))

runs = _table(
    "mc2_runs",
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("id", sa.String(100), nullable=False, unique=True),
    sa.Column("host", _TEXT, nullable=False),
    sa.Column("started_utc", _TIME, nullable=False),
    sa.Column("chip", _TEXT),
    sa.Column("checks", _TEXT),
    sa.Column("versions", sa.JSON, nullable=False),
    # Grows when the run is resumed, which tells a newer copy of it from an older one.
    sa.Column("attempts", sa.Integer, nullable=False),
)

results = _table(
    "mc2_results",
    sa.Column("run", sa.ForeignKey(runs.c.number), primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True, autoincrement=False),
    *(
        sa.Column(name, _TEXT, nullable=False)
        for name in ("op", "workbook", "sheet", "case_name", "fingerprint", "scene", "purpose", "device")
    ),
    sa.Column("case_number", sa.Integer, nullable=False),
    sa.Column("world_size", sa.Integer, nullable=False),
    sa.Column("attempt", sa.Integer, nullable=False),
    sa.Column("status", _TEXT, nullable=False),
    sa.Column("fault", _TEXT),
    sa.Column("message", _TEXT, nullable=False),
    sa.Column("repro", _TEXT, nullable=False),
    sa.Column("seconds", sa.Double, nullable=False),
    # The fused kernel's median time and its interval, where a performance scene measured a right result.
    sa.Column("fused_us", sa.Double),
    sa.Column("fused_low_us", sa.Double),
    sa.Column("fused_high_us", sa.Double),
    # Since version 2. They are empty in the rows that version 1 stored.
    sa.Column("cascade_us", sa.Double),
    # The error margin of a pass: its worst element, in noise units.
    sa.Column("worst_units", sa.Double),
    # Its sizes and dtypes, as text.
    sa.Column("shape", _TEXT),
)


def is_set_up(connection: sa.Connection) -> bool:
    """Whether the tables exist. Refuses those of a later release."""
    if not sa.inspect(connection).has_table(schema.name):
        return False
    version = connection.scalar(sa.select(sa.func.max(schema.c.version)))
    if version is not None and version > SCHEMA_VERSION:
        raise InputError(
            f"the database has schema version {version}, and this mc2-test knows up to {SCHEMA_VERSION}: "
            "upgrade mc2-test"
        )
    return version is not None


def missing_columns(connection: sa.Connection) -> list[str]:
    """Those of the results that an earlier version did not have."""
    present = {column["name"] for column in sa.inspect(connection).get_columns(results.name)}
    return [column.name for column in results.c if column.name not in present]


def set_up(connection: sa.Connection) -> None:
    """Creates or migrates the tables. MySQL cannot undo a step, so each is safe to repeat."""
    if not is_set_up(connection):
        _metadata.create_all(connection)
    for name in missing_columns(connection):
        column = sa.schema.CreateColumn(results.c[name]).compile(connection)
        connection.exec_driver_sql(f"ALTER TABLE {results.name} ADD COLUMN {column}")
    if connection.scalar(sa.select(schema.c.version)) != SCHEMA_VERSION:
        connection.execute(schema.delete())
        connection.execute(schema.insert().values(version=SCHEMA_VERSION))
