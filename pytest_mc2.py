"""The pytest plug-in: `@pytest.mark.mc2(...)` makes one test of each case. See docs/pytest.md.

Every pytest run loads this file, so it imports nothing more until a test has the mark.
"""

from collections.abc import Generator
from typing import Any

import pytest

_FIXTURE = "mc2_case"
_ANSWERS = pytest.StashKey[dict[Any, Any]]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "mc2(workbook or operator, cases, **flags): one test for each MC2 case"
    )
    config.stash[_ANSWERS] = {}


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if not (mark := metafunc.definition.get_closest_marker("mc2")):
        return None
    from mc2_harness.errors import InputError
    from mc2_harness.tools.pytest_cases.collecting import parameters

    try:
        if _FIXTURE not in metafunc.fixturenames:
            raise InputError(f"the test must take the argument {_FIXTURE}")
        if sum(each.name == "mc2" for each in metafunc.definition.own_markers) > 1:
            raise InputError("a test takes only one")
        found = parameters(metafunc.definition.path.parent, *mark.args, **mark.kwargs)
    except (InputError, ValueError, TypeError) as error:
        problem = f"{metafunc.definition.nodeid}, the mark mc2: {error}"
    else:
        return metafunc.parametrize(_FIXTURE, found, indirect=True)
    pytest.fail(problem, pytrace=False)


@pytest.fixture
def mc2_case(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Any:
    """The case's result, as a line of results.jsonl. The test's body runs only after a PASS."""
    if not hasattr(request, "param"):
        pytest.fail(f"{_FIXTURE} needs @pytest.mark.mc2(...) on its test", pytrace=False)
    from mc2_harness.tools.pytest_cases.running import launch

    answers, own = request.config.stash[_ANSWERS], request.param
    if own not in answers:
        others = (_request_of(item) for item in request.session.items if not _is_skipped(item))
        batch = [each for each in others if each and each.flags == own.flags and each not in answers]
        answers.update(launch(dict.fromkeys([own, *batch]), tmp_path_factory.mktemp("mc2")))
    return answers[own].record


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    if item.get_closest_marker("mc2") and not _request_of(item):
        pytest.fail("the mark mc2 made no case here: it needs a test function, not unittest's", pytrace=False)
    if own := _request_of(item):
        from mc2_harness.tools.pytest_cases.running import judge

        judge(item.config.stash[_ANSWERS][own], own)


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    """`xfail` expects a case to fail. It does not excuse one that never ran."""
    report = (yield).get_result()
    answer = item.config.stash[_ANSWERS].get(_request_of(item))
    if answer and answer.problem and report.when == "call" and hasattr(report, "wasxfail"):
        report.outcome = "failed"
        del report.wasxfail


def _request_of(item: pytest.Item) -> Any:
    has_case = hasattr(item, "callspec") and item.get_closest_marker("mc2")
    return item.callspec.params.get(_FIXTURE) if has_case else None  # type: ignore[attr-defined]


def _is_skipped(item: pytest.Item) -> bool:
    """Such a case may hang. If its test runs after all, it gets a launch of its own."""
    return any(
        mark.name == "skip"
        or (mark.name == "skipif" and any([*mark.args, mark.kwargs.get("condition")]))
        or (mark.name == "xfail" and not mark.kwargs.get("run", True))
        for mark in item.iter_markers()
    )
