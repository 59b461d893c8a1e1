"""The established CSV files, derived from case records."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from mc2_harness.cases.names import folder_name
from mc2_harness.results.csv_rows import Rows, RowSource, csv_line
from mc2_harness.results.journal import Append
from mc2_harness.results.performance_csv import overlap_rows, performance_rows
from mc2_harness.results.record import CaseRecord, Status


def _failed_ranks(record: CaseRecord) -> set[int]:
    ranks = set(range(record.world_size))
    if record.status is Status.FAIL:
        return ranks.intersection(record.ranks) or ranks
    return set() if record.status is Status.PASS else ranks


def _verdicts(record: CaseRecord, stem: str) -> Iterator[Rows]:
    if record.purpose not in ("precision", "performance", "determinism"):
        return
    failed = _failed_ranks(record)
    rows = [
        (record.case_name, rank, "FAIL" if rank in failed else "PASS") for rank in range(record.world_size)
    ]
    yield Rows(f"{stem}_result.csv", rows, line_end="\n")


def _result_rows(record: CaseRecord, tag: str) -> Iterator[Rows]:
    return _verdicts(record, record.op + tag)


def _case_name_rows(record: CaseRecord, tag: str) -> Iterator[Rows]:
    if not tag and any(word in record.scene for word in ("npu", "graph", "aclnn")):
        yield Rows("case_name.csv", [(record.case_name,)])


def _determinism_rows(record: CaseRecord, tag: str) -> Iterator[Rows]:
    if record.purpose == "determinism":
        repeatable = record.repeatable or [False] * record.world_size
        # People read this file as the verdict, so a steadily wrong output is False too.
        failed = _failed_ranks(record)
        rows = [(record.case_name, rank, same and rank not in failed) for rank, same in enumerate(repeatable)]
        yield Rows(f"{record.op}{tag}_determin.csv", rows)


def _md5_rows(record: CaseRecord, tag: str) -> Iterator[Rows]:
    if record.same_on_all_ranks is not None:
        yield Rows(f"md5{tag}_res.csv", [(record.case_name, record.same_on_all_ranks)])


def _dfx_rows(record: CaseRecord, tag: str) -> Iterator[Rows]:
    if record.purpose != "dfx":
        return
    plog = device = ""
    if refusal := record.refusal:
        plog = "\n".join(filter(None, [refusal.exception, *refusal.plog_errors]))
        device = "\n".join(refusal.device_errors)
    header = ("case_name", "plog_error", "device_error")
    yield Rows(f"dfx_{record.op}{tag}_result.csv", [(record.case_name, plog, device)], header)


ROW_SOURCES: list[RowSource] = [
    _case_name_rows,
    _result_rows,
    _determinism_rows,
    _md5_rows,
    _dfx_rows,
    performance_rows,
    overlap_rows,
]


class CsvFiles:
    """The CSV files of one output folder.

    These files name no device, so `cpu_apart` gives results of the cpu device files of their own.
    `legacy_stems` maps an operator to the irregular name that its result file also has.
    """

    def __init__(self, out: Path, *, cpu_apart: bool, legacy_stems: Mapping[str, str]) -> None:
        self.out = out
        self._cpu_apart = cpu_apart
        self.legacy_stems = legacy_stems

    def appends(self, record: CaseRecord) -> list[Append]:
        if record.status is Status.SKIP:
            return []
        # An unknown operator's name is whatever the user typed.
        record = record.model_copy(update={"op": folder_name(record.op)})
        tag = "_cpu" if self._cpu_apart and record.device == "cpu" else ""
        tables = [rows for source in ROW_SOURCES for rows in source(record, tag)]
        if (stem := self.legacy_stems.get(record.op, record.op)) != record.op:
            tables += _verdicts(record, stem + tag)
        return [
            Append(
                file=table.file,
                text="".join(csv_line(row, table.line_end) for row in table.rows),
                header=csv_line(table.header, table.line_end) if table.header else "",
            )
            for table in tables
        ]
