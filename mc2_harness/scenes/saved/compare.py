"""The compare scene: judges the results that lie in bin_path, and writes nothing there."""

from collections.abc import Callable, Sequence
from pathlib import Path

from mc2_harness.engine.config import RunConfig
from mc2_harness.engine.run_case import CaseRunner
from mc2_harness.results.record import Result, Status
from mc2_harness.scenes.saved.agreement import BadFiles
from mc2_harness.scenes.saved.established import judge_without_manifest
from mc2_harness.scenes.saved.folder import RESULTS, CaseFolder
from mc2_harness.scenes.saved.saved_case import SavedCase
from mc2_harness.verdict.rank_case import RankCase

NOT_RUN = "not run here: the saved outputs were judged as they are"


class CompareRunner(CaseRunner):
    def run(self, case: RankCase, evidence: Path | None) -> Result:
        return judge_folder(CaseFolder(case, self.config), self.config, RESULTS, _compare)


def judge_folder(
    folder: CaseFolder, config: RunConfig, versions: Sequence[str], judge: Callable[[SavedCase], Result]
) -> Result:
    try:
        if folder.case.group.anyone(folder.has_manifest):
            return judge(SavedCase(folder, config))
        result = judge_without_manifest(folder, versions, config.standard or "established")
        result.notes.append(NOT_RUN)
        return result
    except BadFiles as error:
        return Result(status=Status.ERROR, message=error.message, ranks=error.ranks)


def _compare(saved: SavedCase) -> Result:
    group = saved.folder.case.group
    versions = [version for version in RESULTS if group.anyone(saved.has_fresh(version))]
    # With nothing fresh, judging says what is wrong with the files.
    versions = versions or [next((each for each in RESULTS if group.anyone(saved.has(each))), RESULTS[0])]
    results = [saved.judge(version) for version in versions]
    result = next((each for each in results if each.status is not Status.PASS), results[0])
    result.notes.append(NOT_RUN)
    return result
