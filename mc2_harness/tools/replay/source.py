"""`replay DIR` as a source of cases. Imports torch only when the cases are asked for."""

from dataclasses import dataclass
from pathlib import Path

from mc2_harness.cases.case import Case, Origin
from mc2_harness.cases.choosing import Spans, numbered
from mc2_harness.engine.config import RunConfig, Warn
from mc2_harness.errors import InputError

SHEET = "replay"


@dataclass(frozen=True)
class ReplaySource:
    folder: Path
    spans: Spans = ()
    is_mixed = False

    @property
    def words(self) -> tuple[str, ...]:
        return "replay", str(self.folder), "--cases", *map(str, self.spans)

    def cases(self, config: RunConfig, warn: Warn) -> list[Case]:
        if not self.folder.is_dir():
            raise InputError(f"{self.folder} is not a folder")
        config.import_torch()
        from mc2_harness.captures.folder import is_capture
        from mc2_harness.tools.replay.saved_cases import captured_cases, kept_cases

        folder = self.folder.resolve()
        found = captured_cases(folder, warn) if is_capture(folder) else kept_cases(folder, config, warn)
        flags = ("replay", str(self.folder), "--cases")
        cases = [
            case.model_copy(
                update={"origin": Origin(sheet=SHEET, number=number, flags=(*flags, str(number)))}
            )
            for number, case in enumerate(found, 1)
        ]
        return numbered(cases, self.spans, str(self.folder))
