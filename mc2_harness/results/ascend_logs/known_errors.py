"""What each error code or codeless message means, and whose problem it is."""

from typing import Literal

Cause = Literal["arguments", "tiling", "environment", "peer", "kernel", "unknown"]

_PORT_IN_USE = "HCCL cannot listen on its port: stop the job that holds it, or set HCCL_IF_BASE_PORT."
_TILING = "The operator's tiling failed for this case."
_NO_MEMORY = "The device is out of memory: another job holds it, or the case is too large."

CODES: dict[str, tuple[Cause, str]] = {
    "107002": ("environment", "The thread has no device context: no device was set, or it was reset."),
    "161001": ("arguments", "The operator was given a null argument."),
    "161002": ("arguments", "The operator refused an argument."),
    "207001": ("environment", _NO_MEMORY),
    "361001": ("environment", "A runtime call failed inside the operator's host code."),
    "507014": ("kernel", "A kernel timed out on an AI Core."),
    "507015": ("kernel", "A kernel raised an exception on an AI Core."),
    "507018": ("kernel", "A kernel raised an exception on the AI CPU."),
    "507033": ("environment", "The card cannot be opened: it is faulty, or another process holds it."),
    "507034": ("kernel", "A kernel timed out on a vector core."),
    "507035": ("kernel", "A kernel raised an exception on a vector core."),
    "507046": ("peer", "Waiting for a stream timed out: a kernel hangs or a rank never joined it."),
    "507057": ("peer", "The runtime suspects a fault on another device: read the other ranks' logs."),
    "561000": ("unknown", "The operator failed internally; failed communication is reported this way too."),
    "561001": ("arguments", "The operator could not infer an output shape from these inputs."),
    "561002": ("tiling", _TILING),
    "561003": ("environment", "No kernel was found: the operator package is missing or does not cover this."),
    "EI0001": ("environment", "An HCCL_* environment variable has an invalid value."),
    "EI0002": ("peer", "A rank waited longer than HCCL_EXEC_TIMEOUT for a peer that is stuck or gone."),
    "EI0003": ("arguments", "HCCL refused an argument of a collective."),
    "EI0005": ("peer", "The ranks called a collective with different arguments."),
    "EI0006": ("peer", "A peer did not connect within HCCL_CONNECT_TIMEOUT: it is late, gone or cut off."),
    "EI0019": ("environment", _PORT_IN_USE),
    "EI0020": ("environment", "HCCL cannot listen on its NPU port, usually because another job holds it."),
    "EJ0001": (
        "environment",
        "A card is not free: a process that used it is still there, or has just ended.",
    ),
    "EJ0003": ("environment", _PORT_IN_USE),
    "EL0004": ("environment", _NO_MEMORY),
    "EZ1001": ("arguments", "The operator's parameter check failed."),
    "EZ1008": ("tiling", _TILING),
    "EZ9903": ("unknown", "A runtime call failed, often because of an earlier fault on the device."),
    "EZ9999": ("unknown", "The operator reported an internal error; the text after the code says which."),
    "ERR00006": ("environment", _NO_MEMORY),
    "ERR00100": ("unknown", "A call from torch_npu into CANN failed; CANN's own code says why."),
    "ERR01001": ("arguments", "torch_npu refused a parameter before calling CANN."),
    "ERR01002": ("arguments", "torch_npu refused a type before calling CANN."),
    "ERR01003": ("arguments", "torch_npu refused a value before calling CANN."),
    "ERR01007": ("arguments", "torch_npu does not support the operator with these arguments."),
    "ERR01008": ("environment", "torch_npu did not find something that the operator needs."),
    "ERR01100": ("unknown", "An operator's call into CANN failed; CANN's own code says why."),
    "ERR02200": ("environment", "A call from torch_npu into HCCL failed."),
    "ERR03001": ("unknown", "A check in the graph compiler failed; the text before the code says which."),
    "ERR03005": ("unknown", "The graph compiler failed; the text before the code says why."),
    "ERR03007": ("unknown", "The graph compiler does not support something in this graph."),
    "ERR99999": ("unknown", "A Python exception ended the process."),
}

# These wrap other errors, so they say nothing for or against a refusal.
WRAPPERS = frozenset({"EZ9999", "ERR00100", "ERR01100", "ERR03001", "ERR03005", "ERR03007", "ERR99999"})

# name: (pattern, cause, sentence), the most telling first.
MESSAGES: dict[str, tuple[str, Cause, str]] = {
    "buffer-too-small": (
        r"(?i:HCCL_?BUFF_?SIZE\w*.{0,60}\b(small|not enough|insufficient)|NEEDED_HCCL_BUFFSIZE"
        r"|\b(increase|enlarge|exceeds?|(larger|greater) than)\b.{0,40}HCCL_?BUFF_?SIZE)",
        "environment",
        "The communication buffer is too small for this case: raise HCCL_BUFFSIZE.",
    ),
    "port-in-use": (r"port is being used|Address already in use|EADDRINUSE", "environment", _PORT_IN_USE),
    "out-of-memory": (
        r"[Oo]ut of memory|Memory resources are exhausted|can't allocate memory|std::bad_alloc",
        "environment",
        _NO_MEMORY,
    ),
    "not-installed": (
        r"not in libopapi\.so|(?i:(not|n't) find.{0,20}tiling func)|ge_converter is not implemented",
        "environment",
        "The installed CANN or torch_npu lacks this operator.",
    ),
    "communication-setup": (
        r"fails to invoke the Hccl\w+ function",
        "environment",
        "HCCL could not set up the operator's links or buffers; its earlier lines say why.",
    ),
    "aicpu-exception": (
        r"sqe_type=\d+\(aicpu\)|(?i:aicpu exception|exception occurred during AICPU execution)",
        "kernel",
        "A task on the AI CPU raised an exception. Communication runs there: see the device log.",
    ),
    "core-exception": (
        r"errorStr:|exception of .{0,20}(aivec|aicore)|(?i:(aicore|vector core) exception)"
        r"|(?m:^(?!.*\(aicpu\)).*\(task exception\))",
        "kernel",
        "A kernel raised an exception on the device, such as an address out of range.",
    ),
    "wait-expired": (
        r"timeout, (tag=\d+, )?rankId=\d+, aivId=\d+",
        "peer",
        "A kernel gave up waiting for another rank; rankId is the rank that waited, not the cause.",
    ),
    "peer-gone": (
        r"Connection (closed|reset) by peer",
        "peer",
        "Another rank closed its connection: it failed first.",
    ),
    # torchair gives any failed assertion the same code, so only the traceback shows who raised it.
    "converter-refusal": (
        r"ge_converter/custom/\w+\.py\", line \d+, in \w+\s+raise (Assertion|Runtime|Type|Value)Error",
        "arguments",
        "The operator's graph converter refused these arguments.",
    ),
    "tiling-failed": (
        r"(?i:\btiling failed|failed to execute tiling func)|-phase UB pool overflow:",
        "tiling",
        _TILING,
    ),
}
