"""Takes secrets out of text that leaves the server."""

import json
import os
import re
from collections.abc import Mapping
from urllib.parse import quote, unquote

HIDDEN = "***"
# The values of all other variables are treated as secrets.
ALLOWED_VARIABLES = frozenset(
    """
    ASCEND_CUSTOM_OPP_PATH ASCEND_GLOBAL_LOG_LEVEL ASCEND_HOME_PATH ASCEND_LAUNCH_BLOCKING ASCEND_OPP_PATH
    ASCEND_PROCESS_LOG_PATH ASCEND_RT_VISIBLE_DEVICES ASCEND_SLOG_PRINT_TO_STDOUT ASCEND_WORK_PATH
    GLOO_SOCKET_IFNAME HCCL_ALGO HCCL_BUFFSIZE HCCL_CONNECT_TIMEOUT HCCL_DETERMINISTIC HCCL_EXEC_TIMEOUT
    HCCL_HOST_SOCKET_PORT_RANGE HCCL_IF_BASE_PORT HCCL_INTRA_PCIE_ENABLE HCCL_INTRA_ROCE_ENABLE
    HCCL_NPU_SOCKET_PORT_RANGE HCCL_OP_EXPANSION_MODE HCCL_SOCKET_IFNAME INF_NAN_MODE_ENABLE
    INF_NAN_MODE_FORCE_DISABLE LD_LIBRARY_PATH LD_PRELOAD MC2_COMPILE_TIMEOUT MC2_CPP_BIN MC2_RELEASE_TIMEOUT
    MC2_START_TIMEOUT MC2_STOP_TIMEOUT OMP_NUM_THREADS PYTHONPATH PYTORCH_NPU_ALLOC_CONF TASK_QUEUE_ENABLE
    """.split()  # noqa: SIM905
)
_SECRET_NAME = r"(?i:passw(?:or)?d|passphrase|secret|token|credentials?|(?:api|access|private)[_-]?key)"
_LOGIN = re.compile(r"(?<=://)\S+(?=@)")
_ASSIGNED = re.compile(
    rf"""({_SECRET_NAME}["']? ?[=:] ?|--[\w-]{{0,40}}{_SECRET_NAME} |\b(?:Bearer|Authorization: \w+) )"""
    r"""(?:"[^"\n]*"|'[^'\n]*'|[^\s&]+)"""
)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*")
# Shorter values, such as 1 or true, appear everywhere by chance.
_SHORTEST_VALUE, _SHORTEST_PASSWORD = 8, 4


class Redactor:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.allowed = {name: environment[name] for name in sorted(ALLOWED_VARIABLES & environment.keys())}
        self._hidden_names = environment.keys() - ALLOWED_VARIABLES
        secrets = {each for name in self._hidden_names for each in _secrets_in(name, environment[name])}
        # A message may quote a value, and a log may quote the message.
        for _ in range(2):
            secrets |= {spelling for each in secrets for spelling in _quoted(each)}
        self._secrets = sorted(secrets, key=len, reverse=True)

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        return _ASSIGNED.sub(rf"\1{HIDDEN}", _LOGIN.sub(HIDDEN, _PRIVATE_KEY.sub(HIDDEN, text)))

    def json(self, value: object) -> object:
        """Works on parsed JSON, because its escapes would hide a secret from `text`."""
        if isinstance(value, dict):
            return {key: HIDDEN if key in self._hidden_names else self.json(value[key]) for key in value}
        if isinstance(value, list):
            return list(map(self.json, value))
        return self.text(value) if isinstance(value, str) else value


def _quoted(value: str) -> list[str]:
    """As Python, JSON and URLs write it."""
    inside_quotes = [repr(value), ascii(value), json.dumps(value), json.dumps(value, ensure_ascii=False)]
    return [
        *(each[1:-1] for each in inside_quotes),
        repr(os.fsencode(value))[2:-1],
        quote(os.fsencode(value), ""),
    ]


def _secrets_in(name: str, value: str) -> list[str]:
    """A path is left alone, since tracebacks need it."""
    passwords = [login.partition(":")[2] or login for login in _LOGIN.findall(value)]
    passwords += map(unquote, passwords.copy())
    if os.path.isabs(value) and os.path.lexists(value):  # noqa: PTH117 (Path raises for a long name)
        return []
    if re.search(rf"{_SECRET_NAME}|(?i:pass|pwd|key|auth|\bpin_|_pin\b)", name):
        passwords.append(value)
    values = [each for each in (value, *value.splitlines()) if len(each.strip()) >= _SHORTEST_VALUE]
    return values + [each for each in passwords if len(each) >= _SHORTEST_PASSWORD]
