"""Finds known errors in exception text or log lines."""

import re
from dataclasses import dataclass

from mc2_harness.results.ascend_logs.known_errors import CODES, MESSAGES, WRAPPERS, Cause

# Six digits are a code only after a word that announces one: shapes and pids have six digits too.
_CODE = re.compile(
    r"(?i:\b(?:err(?:or)?[ _]?code|errno|ret(?:urn)?[ _]?(?:code)?|result|status|returned))"
    r"(?: is)?[\s:=\[(]{1,4}([1-5]\d{5})(?!\w|\.\d)"
    r"|(?<![\w/-])(E[A-Z]\d{4})(?=[:\[)])"
    r"|(?<![\w/-])(ERR\d{5})\b"
)
# CANN's stock advice lists every possible cause, so it is no evidence of any.
_ADVICE = re.compile(r"\b(?:Possible Cause|Solution):.*")
_PREFIX = re.compile(r".*?\[PID: ?\d+\]:? [\d:.-]+ |.*?\[ERROR\] \w+\(.*?\):[\d:.-]+ ")
_SOURCE_LOCATION = re.compile(r"\[FUNC:.*")
_PATTERNS = {name: re.compile(pattern) for name, (pattern, _, _) in MESSAGES.items()}
_REFUSING = ("arguments", "tiling")
_UNLISTED: tuple[Cause, str] = ("unknown", "This code is not in the table; see CANN's error reference.")
_SUMMARY_LENGTH = 300
# torch_npu puts this before HCCL's own code, which says more.
_HCCL_FAILED = "ERR02200"


@dataclass(frozen=True)
class Explanation:
    # The error code, or a name such as "port-in-use" for a message that has none.
    code: str
    sentence: str
    cause: Cause

    def order(self) -> tuple[bool, bool, bool]:
        """Sorts causes before the refusals and wrappers that follow from them."""
        return self.cause == "unknown", self.cause in _REFUSING, self.code == _HCCL_FAILED


def explain(text: str) -> list[Explanation]:
    """Each distinct error in the text, the most telling first."""
    text = _ADVICE.sub("", text)
    found = []
    for code in dict.fromkeys("".join(groups) for groups in _CODE.findall(text)):
        cause, sentence = CODES.get(code, _UNLISTED)
        found.append(Explanation(code, sentence, cause))
    said = {explanation.sentence for explanation in found}
    for name, (_, cause, sentence) in MESSAGES.items():
        if sentence not in said and _PATTERNS[name].search(text):
            found.append(Explanation(name, sentence, cause))
    return sorted(found, key=Explanation.order)


def meaning(text: str) -> str:
    """The most telling known error, as the end of a message; empty if there is none."""
    known = (each for each in explain(text) if each.cause != "unknown")
    return next((f" [{each.code}] {each.sentence}" for each in known), "")


def explanation_in(message: str) -> Explanation | None:
    """The error that `meaning` has named in a message, or else the most telling one in it."""
    known = CODES | {name: (cause, sentence) for name, (_, cause, sentence) in MESSAGES.items()}
    named = (
        Explanation(code, text, cause) for code, (cause, text) in known.items() if f"[{code}] " in message
    )
    return next(named, None) or next(iter(explain(message)), None)


def is_refusal(text: str) -> bool:
    """Whether the arguments or the tiling were refused, with no sign that anything else went wrong."""
    telling = [e for e in explain(text) if not _is_neutral(e.code)]
    return bool(telling) and all(e.cause in _REFUSING for e in telling)


def _is_neutral(code: str) -> bool:
    # Each CANN release adds operator (EZ) codes, which come on top of a numeric one.
    return code in WRAPPERS or (code.startswith("EZ") and code not in CODES)


def summarize(text: str) -> str:
    """The one line of a long exception that gives the reason."""
    lines = [line for raw in _ADVICE.sub("", text).splitlines() if (line := raw.strip())]
    reason = _SOURCE_LOCATION.sub("", _reason(lines)) if lines else ""
    if prefix := _PREFIX.match(reason):
        reason = reason[prefix.end() :]
    return reason if len(reason) <= _SUMMARY_LENGTH else reason[: _SUMMARY_LENGTH - 3] + "..."


def _reason(lines: list[str]) -> str:
    def matching(pattern: str) -> list[str]:
        return [line for line in lines if re.search(pattern, line)]

    def saying(*names: str) -> list[str]:
        return [line for name in names for line in matching(MESSAGES[name][0])]

    coded = matching(r"\bE[A-Z]\d{4}[:\[)]")
    candidates = (
        saying("buffer-too-small", "port-in-use", "out-of-memory", "not-installed")
        or matching("errorStr:")
        # These two codes head a stock phrase; the operator's own words follow.
        or [line for line in coded if not re.search("EZ1008|E.9999.{0,3}Inner Error", line)]
        or matching(r"\[FUNC:")
        or coded
        or matching(r"errno\[\d+\]")
        # The last exception of a Python traceback.
        or matching(r"^[\w.]+(Error|Exception): \S")[-1:]
        or lines
    )
    return candidates[0]
