"""What a run stores. Every report, CSV file and database row derives from these models."""

# ruff: noqa: RUF012 (pydantic copies these defaults)

from datetime import datetime
from enum import Enum
from typing import Literal

from pydantic import Field

from mc2_harness.results.stored import Stored
from mc2_harness.results.timing import Timing

FORMAT_VERSION = 1

Fault = Literal[
    "shape-or-dtype",
    "non-finite",
    "input-modified",
    "aliased",
    "out-of-bounds",
    "unwritten",
    "stale",
    "missing-rank",
    "duplicated-rank",
    "rank-order",
    "bias",
    "scale",
    "inner-tail",
    "layout",
    "low-precision",
    "region",
    "isolated",
    "nondeterministic",
    "unknown",
]

# What a scene judges. "inputs" only saves files, so its PASS says nothing about a kernel.
Purpose = Literal["precision", "performance", "determinism", "dfx", "inputs"]


class Status(str, Enum):
    PASS = "PASS"
    FAIL = "FAIL"
    ERROR = "ERROR"
    TIMEOUT = "TIMEOUT"
    CRASH = "CRASH"
    SKIP = "SKIP"


def now() -> datetime:
    return datetime.now().astimezone()


class Seconds(Stored):
    total: float = 0.0
    device: float = 0.0


class Element(Stored):
    index: list[int]
    expected: float
    actual: float


class WrongOutput(Stored):
    """Where one output of one rank is wrong."""

    rank: int
    output: str
    shape: list[int]
    wrong_elements: int
    worst: list[Element] = []
    # The output as a matrix, cut into at most 16 x 32 tiles: one string per row of tiles and one
    # digit per tile, from 0 (all right) to 9 (all wrong).
    error_map: list[str] = []


class DfxEvidence(Stored):
    """What a DFX case raised and logged."""

    exception: str = ""
    plog_errors: list[str] = []
    device_errors: list[str] = []


class Result(Stored):
    """What running one case found."""

    status: Status
    fault: Fault | None = None
    message: str = ""
    # For FAIL the ranks with a wrong output; otherwise the culprits.
    ranks: list[int] = []
    symbol: str | None = None
    seconds: Seconds = Field(default_factory=Seconds)
    notes: list[str] = []
    method: Literal["full", "sampled"] | None = None
    unchecked_share: float = 0.0
    wrong_outputs: list[WrongOutput] = []
    # Per rank: whether repeated calls gave the same bytes (determinism scenes).
    repeatable: list[bool] | None = None
    # Per rank, by output name (determinism scenes and --weight_same).
    md5: list[dict[str, str]] | None = None
    # Whether all ranks gave the same output from the same weights (--weight_same).
    same_on_all_ranks: bool | None = None
    refusal: DfxEvidence | None = None
    timing: Timing | None = None

    @property
    def valid_timing(self) -> Timing | None:
        """The timing, if the result was right and every time is a positive number."""
        timing = self.timing
        return (
            timing if timing and timing.valid and timing.fused.is_sound and timing.cascade.is_sound else None
        )


class CaseRecord(Result):
    """One line of results.jsonl."""

    op: str
    workbook: str
    sheet: str
    case_name: str
    case_number: int
    fingerprint: str
    attempt: int = 1
    scene: str
    purpose: Purpose = "precision"
    device: str
    world_size: int
    repro: str
    finished: datetime = Field(default_factory=now)


class RunInfo(Stored):
    """run.json."""

    format_version: int = FORMAT_VERSION
    id: str = ""
    command: list[str]
    # Digest of the flags that decide what runs; --resume continues a run with the same one.
    identity: str = ""
    host: str = ""
    started: datetime = Field(default_factory=now)
    finished: datetime | None = None
    exit_status: int | None = None
    scene: str
    standard: str | None = None
    device: str
    chip: str | None = None
    world_size: int
    # (index, count) under --shard.
    shard: tuple[int, int] | None = None
    # Keys: mc2_test, python, torch, torch_npu, cann, cann_timestamp, driver.
    versions: dict[str, str | None] = {}
    environment: dict[str, str] = {}
