"""What a run stores. Every report, CSV file and database row derives from these models."""

# ruff: noqa: RUF012 (pydantic copies these defaults)

from collections.abc import Iterable
from datetime import date, datetime
from enum import Enum
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, StringConstraints

from mc2_harness.results.stored import Stored
from mc2_harness.results.timing import Timing

FORMAT_VERSION = 3

Fault = Literal[
    "shape-or-dtype",
    "non-finite",
    "input-modified",
    "aliased",
    "out-of-bounds",
    "storage-offset",
    "unwritten",
    "stale",
    "missing-rank",
    "duplicated-rank",
    "rank-order",
    "routing",
    "bias",
    "scale",
    "inner-tail",
    "layout",
    "input-values",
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
    # The rows that the map covers, if only some of the output's rows are defined.
    compared_rows: int | None = None


class DfxEvidence(Stored):
    """What a DFX case raised and logged."""

    exception: str = ""
    plog_errors: list[str] = []
    device_errors: list[str] = []


class Margin(Stored):
    """How far the outputs are from the truth on the case's data, on the worst rank and output."""

    # In noise units. An element fails from 6.
    worst_units: float = 0.0
    rms_units: float = 0.0
    # Under a named standard that compares with the cascade: the kernel's error over the cascade's.
    ratios: dict[str, float] = {}

    @classmethod
    def worst_of(cls, margins: Iterable["Margin"]) -> "Margin":
        worst = cls()
        for each in margins:
            worst.worst_units = max(worst.worst_units, each.worst_units)
            worst.rms_units = max(worst.rms_units, each.rms_units)
            for name, ratio in each.ratios.items():
                worst.ratios[name] = max(ratio, worst.ratios.get(name, 0))
        return worst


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
    # Of a PASS.
    margin: Margin | None = None
    wrong_outputs: list[WrongOutput] = []
    # Per rank: whether repeated calls gave the same bytes (determinism scenes).
    repeatable: list[bool] | None = None
    # Per rank, by output name (determinism scenes and --weight_same).
    md5: list[dict[str, str]] | None = None
    # Whether all ranks gave the same output from the same weights (--weight_same).
    same_on_all_ranks: bool | None = None
    refusal: DfxEvidence | None = None
    timing: Timing | None = None
    # Whether it called a function of --kernels. None without that flag, or if the ranks could not say.
    used_kernels_file: bool | None = None

    @property
    def valid_timing(self) -> Timing | None:
        """The timing, if the result was right and every time is a positive number."""
        timing = self.timing
        return (
            timing if timing and timing.valid and timing.fused.is_sound and timing.cascade.is_sound else None
        )


class InputForm(Stored):
    name: str
    shape: list[int]
    dtype: str


class CaseForm(Stored):
    """What a case computes on. It is empty before format 3, and for a row that cannot be read."""

    sizes: dict[str, int] = {}
    # Those that do not have their default.
    options: dict[str, str] = {}
    # The first ones of rank 0.
    inputs: list[InputForm] = []

    @property
    def dtypes(self) -> list[str]:
        return list(dict.fromkeys(each.dtype for each in self.inputs))


class PlannedCase(Stored):
    """One line of plan.jsonl."""

    op: str
    workbook: str
    sheet: str
    case_name: str
    case_number: int
    fingerprint: str
    scene: str
    purpose: Purpose = "precision"
    device: str
    world_size: int
    repro: str
    form: CaseForm = Field(default_factory=CaseForm)


class Failure(Stored):
    """An attempt that ran and did not pass."""

    status: Status
    fault: Fault | None = None
    message: str = ""

    def __str__(self) -> str:
        return ": ".join(filter(None, [self.status.value, self.fault, self.message]))


class CaseRecord(PlannedCase, Result):
    """One line of results.jsonl."""

    # The id of the run that wrote it. Empty in format 1.
    run: str = ""
    # 0 for the ERROR that a reader puts in place of a missing result.
    attempt: int = 1
    finished: datetime = Field(default_factory=now)
    # Of the same case with the same build.
    earlier_failures: list[Failure] = []
    # The reason why its failure does not turn the run red.
    waiver: str | None = None

    @property
    def failed(self) -> bool:
        return self.status not in (Status.PASS, Status.SKIP)

    @property
    def was_rejected(self) -> bool:
        """Whether it is an ERROR for which nothing ran, such as a bad row or a missing result."""
        return self.status is Status.ERROR and not self.seconds.total

    @property
    def failures(self) -> list[Failure]:
        """Those of all its attempts that ran."""
        own = Failure(status=self.status, fault=self.fault, message=self.message)
        return (
            [*self.earlier_failures, own] if self.failed and not self.was_rejected else self.earlier_failures
        )

    @property
    def is_flaky(self) -> bool:
        return bool(self.earlier_failures) and not self.failed


# A case within one run: workbook, sheet, case number.
RowKey = tuple[str, str, int]


def row_key(case: PlannedCase) -> RowKey:
    return case.workbook, case.sheet, case.case_number


class SuitePart(Stored):
    """Which sweep of a suite a run is. Groups count from 0, and a group's sweeps from 1."""

    # Of the suite's chip, groups, sweeps and cases.
    digest: str
    group: int
    groups: int
    sweep: int
    sweeps: int

    def __str__(self) -> str:
        return f"{self.digest}:{self.group}/{self.groups}:{self.sweep}/{self.sweeps}"


_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class Waiver(Stored):
    """One [[waiver]] table."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    op: _Text
    case: _Text
    reason: _Text
    fault: Fault | None = None
    status: Literal["FAIL", "ERROR", "TIMEOUT", "CRASH", "FLAKY", "SLOWER"] | None = None
    chip: str | None = None
    scene: _Text | None = None
    until: date | None = None
    """The last day on which it holds."""
    may_pass: bool = False
    """Whether it stays valid when its cases pass or are absent, as for a defect of only some releases."""

    def __str__(self) -> str:
        return f"the waiver of {self.op} {self.case} ({self.reason})"


class Waivers(Stored):
    """A file's tables, and the day on which they were read."""

    tables: list[Waiver]
    day: date

    def has_expired(self, waiver: Waiver) -> bool:
        return waiver.until is not None and waiver.until < self.day


class RunInfo(Stored):
    """run.json."""

    format_version: int = FORMAT_VERSION
    id: str = ""
    command: list[str]
    # Digest of the flags that decide what runs; --resume continues a run with the same one.
    identity: str = ""
    host: str = ""
    # Where the command ran. The paths in rerun commands start here. Empty before format 3.
    working_folder: str = ""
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
    # Digest of the cases and ranks of all its shards together.
    all_shards: str | None = None
    suite: SuitePart | None = None
    # The id of the run that --rerun-failed named.
    rerun_of: str | None = None
    waivers: Waivers | None = None
    # Digest of plan.jsonl. None in format 1, and until the run has read its cases.
    plan: str | None = None
    # Why it stopped early, or why it is not green though no case failed.
    error: str = ""
    # What decides which code this server loads, beside the versions. --resume needs the same.
    setup: dict[str, str | None] = {}
    # The build. Keys: label, mc2_test, python, kernels, plugins, local_code, custom_ops, torch, torch_npu,
    # cann, cann_timestamp, driver.
    versions: dict[str, str | None] = {}
    environment: dict[str, str] = {}
