"""All that is particular to a family of operators is in its own folder."""

import itertools
import re
import subprocess
import sys
from pathlib import Path

import pytest

import mc2_harness
from mc2_harness.devices.entries import ENTRIES, declare_entries
from op_class.parts.modes import Mode, unfolded
from op_class.registry import operators
from tests.operators.optional_parts import has_matmul, with_cpp_golden

HARNESS = Path(mc2_harness.__file__).parent
# `explain` reads CANN's logs without loading torch, so it cannot ask an operator about its messages.
LOG_READERS = {"results/ascend_logs/engram.py"}


def test_the_harness_names_no_operator_and_no_fused_kernel():
    names = {name.removeprefix("aclnn") for name in operators()}
    entries = {name for name, entry in ENTRIES.items() if entry.cpu_module.startswith("op_class.")}
    assert {op.entry for op in operators().values() if op.entry} <= entries
    pattern = re.compile(rf"\b(?:aclnn)?(?:{'|'.join(names | entries)})\b")
    naming = {
        path.relative_to(HARNESS).as_posix(): found
        for path in HARNESS.rglob("*")
        if path.suffix in (".py", ".jinja", ".js") and (found := pattern.findall(path.read_text("utf-8")))
    }
    assert naming.keys() == LOG_READERS, naming


def test_no_family_imports_another():
    for path in (HARNESS.parent / "op_class").glob("*/*.py"):
        imported = set(re.findall(r"from op_class\.(\w+)", path.read_text("utf-8")))
        assert imported <= {path.parent.name, "common", "parts"}, path


@pytest.mark.parametrize("op", operators().values(), ids=operators())
def test_inheritance_is_a_short_chain(op):
    chain = [base for base in op.__mro__ if base.__module__.startswith("op_class.")]
    assert len(chain) <= 5
    assert all(base.__bases__ == (parent,) for base, parent in itertools.pairwise(chain))


@pytest.mark.slow
def test_a_cpu_kernel_is_imported_only_when_it_is_looked_up():
    script = """
import sys
from op_class.registry import operators
from mc2_harness.devices.cpu_kernels.library import kernels
def loaded(): return [name for name in sys.modules if name.startswith("op_class") and "cpu_kernels" in name]
operators()
print(loaded())
print(kernels()["quant_all_reduce"], loaded())
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=HARNESS.parent, text=True)
    assert output.splitlines() == [
        "[]",
        "mc2_cpu.quant_all_reduce.default ['op_class.quant_reduce.cpu_kernels']",
    ]


def test_two_families_cannot_declare_one_kernel():
    with pytest.raises(ValueError, match="quant_all_reduce is declared twice"):
        declare_entries("quant_all_reduce", cpu_module="other")


def test_a_misspelt_choice_is_an_error():
    with pytest.raises(TypeError, match="no choice called bais"):
        Mode.of(dtype="int8", bais=True)
    with pytest.raises(KeyError):
        unfolded({"mode": Mode.of(dtype="int8")})["bais"]


def test_the_first_release_keeps_its_optional_parts():
    """Other tests leave out the operators that lack these."""
    assert len(with_cpp_golden()) >= 22
    assert sum(map(has_matmul, operators())) >= 18
    assert sum(bool(op.models) for op in operators().values()) >= 22
