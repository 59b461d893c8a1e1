"""Publishes verdicts in the established forms: MC2_result_{NAME}.csv, op_alpha and op_alpha_detail."""

import hashlib
import socket
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal

import psutil
import sqlalchemy as sa

from mc2_harness.results.csv_rows import csv_line
from mc2_harness.results.database.connection import Database
from mc2_harness.results.database.established_verdicts import Verdicts
from mc2_harness.results.files import replace_file

_COMPONENT = "mc2_test"
_ENVIRONMENT_TYPE = 1982
_HEADER = "用例名,组件,任务ID,version,状态,开始时间,结束时间,用例总数,执行成功数,执行失败数"


@dataclass(frozen=True)
class EstablishedTask:
    name: str
    verdicts: Verdicts
    cann_timestamp: str | None
    time: str = field(default_factory=lambda: f"{datetime.now():%Y-%m-%d %H:%M:%S}")

    @property
    def version(self) -> str:
        # These forms have no column for the device, and their readers group by version.
        return "cpu" if self.verdicts.on_cpu else f"{self.cann_timestamp}_newest"

    @property
    def failed(self) -> int:
        return sum(map(bool, self.verdicts.failures.values()))

    def write_csv(self, folder: Path) -> Path:
        lines = [csv_line(_HEADER.split(","))]
        for case, failure in self.verdicts.failures.items():
            outcome = (_state(failure), self.time, self.time, 1, int(not failure), int(bool(failure)))
            lines.append(csv_line((case, _COMPONENT, "", self.version, *outcome)))
        path = folder / f"MC2_result_{self.name}.csv"
        replace_file(path, "".join(lines).encode("utf-8-sig"))
        return path

    def send(self, database: Database) -> Literal["uploaded", "already there", "no tables"]:
        if database.is_absent:
            return "no tables"
        task_id = self._id()
        shared = {
            "任务ID": task_id,
            "组件": _COMPONENT,
            "结束时间": self.time,
            "version": self.version,
            "env_type": _ENVIRONMENT_TYPE,
        }
        summary = {**shared, **self._totals()}
        details = [
            {**shared, "用例名": case, "用例结果": "Fail" if failure else "Pass"}
            for case, failure in self.verdicts.failures.items()
        ]
        tasks = sa.table("op_alpha", *map(sa.column, summary))
        cases = sa.table("op_alpha_detail", *map(sa.column, details[0]))
        with database.writing() as connection:
            if not all(sa.inspect(connection).has_table(table.name) for table in (tasks, cases)):
                return "no tables"
            if connection.scalar(sa.select(tasks.c["任务ID"]).where(tasks.c["任务ID"] == task_id)):
                return "already there"
            connection.execute(tasks.insert(), summary)
            connection.execute(cases.insert(), details)
        return "uploaded"

    def _id(self) -> str:
        """The same until a result is added, so that a second upload is recognised."""
        written = [path.stat().st_mtime_ns for path in self.verdicts.files]
        digest = hashlib.sha256(repr((self.name, written, self.verdicts.failures)).encode()).hexdigest()
        return f"{_COMPONENT}00{int(digest, 16) % 10**10}"

    def _totals(self) -> dict[str, object]:
        total = len(self.verdicts.failures)
        return {
            "用例名": self.name,
            "状态": _state(self.failed),
            "开始时间": self.time,
            "用例总数": total,
            "执行成功数": total - self.failed,
            "执行失败数": self.failed,
            "已分析数": 0,
            "执行率": 1.0,
            "执行成功率": round(1 - self.failed / total, 3),
            "ips": _own_address(),
            "invalid": "",
            "pressure": 2 * total,
        }


def _state(failed: object) -> str:
    return "failed" if failed else "success"


def _own_address() -> str:
    links = [link for interface in psutil.net_if_addrs().values() for link in interface]
    addresses = [link.address for link in links if link.family == socket.AF_INET]
    return min(addresses, key=lambda address: address.startswith("127."), default="")
