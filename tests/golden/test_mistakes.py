"""A broken plug-in gives one line that names the class and the mistake."""

import textwrap

import pytest

import mc2_harness as mc2
from mc2_harness.op_interface.loading import load_operators

TEMPLATE = """
import torch
import mc2_harness as mc2

class Base(mc2.Operator):
    m: int = mc2.size()
    dtype: str = mc2.choice("fp16", "bf16")

    def inputs(self, rank):
        yield mc2.left("x1", (self.m, 8), self.dtype)
        yield mc2.right("x2", (8, 4), self.dtype)

    def fused(self, x, kernels, group):
        return dict(y=kernels.product(x.x1, x.x2))

class Whole(Base):
    def golden(self, x, ops):
        return dict(y=ops.matmul(x.x1, x.x2))

@mc2.register("Broken")
class Mine({base}):
{body}

@mc2.register("Good")
class Good(Whole):
    pass
"""


def golden(expression):
    return f"def golden(self, x, ops):\n    y = ops.matmul(x.x1, x.x2)\n    return {expression}"


MISTAKES = {
    "has no method golden(self, x, ops)": "pass",
    "must define golden as golden(self, x, ops)": "def golden(self, x): pass",
    "field called ranks, which is a reserved name": "ranks: int = mc2.size()",
    "field called seed, which is a reserved name": "seed: int = mc2.size()",
    "field called copy, which is a reserved name": "copy: bool = mc2.choice(False, True)",
    "call it n": "N: int = mc2.size()",
    "has no value for its field n": "n: int",
    "size n whose limits allow no value": "n: int = mc2.size(9, 15, multiple=8)",
    "choice mode with no value": "mode: str = mc2.choice()",
    "unknown chip, '910X'": "chips = {'910X': (2,)}",
    "opaque_outputs as a tuple": "opaque_outputs = 'z'",
    "unknown key 'M' in its example 't'. Did you mean m?": "examples = (mc2.Example('t', {'M': 64}),)",
    "unknown key 'sead'": "illegal = (mc2.Example('t', {}, {'sead': 1}),)",
    "examples as a tuple of Example": "examples = mc2.Example('t', {})",
    "two inputs are called x": "def inputs(self, rank): return [mc2.data('x', (4,), 'fp16')] * 2",
    "get is a reserved name": "def inputs(self, rank): yield mc2.data('get', (4,), 'fp16')",
    "expected an input such as left": "def inputs(self, rank): yield torch.ones(3)",
    "expected a dtype": "def inputs(self, rank): yield mc2.data('x', (4,), 'fp17')",
    "expected a tuple of sizes": "def inputs(self, rank): yield mc2.data('x', (4), 'fp16')",
    "not rnage": "def inputs(self, rank): yield mc2.data('x', (4,), 'fp16', rnage=(0, 1))",
    "ZeroDivisionError": "def check(self): 1 / 0",
    "uses `mul`": golden("{'y': y.map(lambda t: t * 2)}"),
    "uses `softmax`": golden("{'y': y.map(lambda t: t.softmax(-1))}"),
    "uses `pad`": golden("{'y': y.map(lambda t: torch.nn.functional.pad(t, (0, 1), value=9))}"),
    "made of the elements": golden("{'y': y.map(lambda t, other=torch.ones(3): other)}"),
    "has no `data`": golden("{'y': y.data}"),
    "is not a tensor": golden("{'y': y * 2}"),
    "torch cannot take": golden("{'y': torch.relu(y)}"),
    "not a Tensor": golden("{'y': ops.add(y, torch.ones(4))}"),
    "its output y is a Tensor": golden("{'y': torch.ones(4)}"),
    "at least one output": golden("{}"),
    "must return a dict": golden("y"),
    "no input called gamma": golden("{'y': ops.add(y, x.gamma)}"),
    "cannot multiply": golden("{'y': ops.matmul(y, x.x2)}"),
    "of one dtype": golden("{'y': ops.matmul(x.x1, ops.cast(x.x2, 'bf16'))}"),
    "do not divide by 2 ranks": golden("{'y': ops.reduce_scatter(y.map(lambda t: t[:3]))}"),
    "at least one axis": golden("{'y': ops.apply(torch.sum, y)}"),
    "names 2 dtypes": golden("{'y': ops.apply(torch.exp, y, out=('fp16', 'fp32'))}"),
    "do not fit in a capacity": golden("{'y': ops.prefix(y, 1)}"),
    "one bool for each": golden("{'y': ops.masked(y, [True])}"),
    "last step": golden("{'y': ops.all_reduce(ops.prefix(y, 99))}"),
    "never compared": "opaque_outputs = ('y',)\n" + golden("{'y': y}"),
}


def loaded(tmp_path, text):
    (path := tmp_path / "team_ops.py").write_text(text)
    return load_operators([str(path)])


@pytest.mark.parametrize("says", MISTAKES)
def test_a_mistake_is_named_and_stops_no_other_operator(tmp_path, says):
    base = "Base" if says.startswith("has no method") else "Whole"
    operators = loaded(tmp_path, TEMPLATE.format(base=base, body=textwrap.indent(MISTAKES[says], "    ")))
    [line] = operators.problems.values()
    assert says in line
    assert "team_ops.py: Mine" in line
    assert "\n" not in line
    assert {"Good", "aclnnMatmulAllReduce"} <= operators.keys()
    assert "Broken" not in operators


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("import no_such_package", "does not load at line 1 of team_ops.py, `import no_such_package`"),
        ("def broken(:", "does not load: SyntaxError"),
        ("x = 1", "registers no operator"),
        ("import mc2_harness as mc2\n@mc2.register\nclass Mine(mc2.Operator): pass", '@register("Name")'),
        ("import mc2_harness as mc2\n@mc2.register('A')\nclass Mine: pass", "Mine does not inherit"),
        (
            "import mc2_harness as mc2\nclass Mine(mc2.Operator):\n    m = mc2.size()",
            "`class Mine(mc2.Operator):`",
        ),
        (TEMPLATE.format(base="Whole", body="    pass").replace('"Broken"', '"a.b"'), "only letters"),
    ],
)
def test_a_file_that_does_not_load_is_named(tmp_path, text, says):
    operators = loaded(tmp_path, text)
    [line] = operators.problems.values()
    assert says in line
    assert "aclnnMatmulAllReduce" in operators


def test_a_shipped_operator_is_not_tested_in_a_plugins_name(tmp_path):
    text = TEMPLATE.format(base="Whole", body="    pass").replace('"Broken"', '"aclnnMatmulAllReduce"')
    operators = loaded(tmp_path, text)
    assert "which is already in use" in operators.problem_of("aclnnMatmulAllReduce")


def test_the_planners_words_are_free_for_columns(tmp_path):
    body = "    layout: str = mc2.choice('nd', 'nz')\n    workload: int = mc2.size()"
    operators = loaded(tmp_path, TEMPLATE.format(base="Whole", body=body))
    assert not operators.problems
    assert operators["Broken"].options == {"dtype": ("fp16", "bf16"), "layout": ("nd", "nz")}


def test_a_missing_public_name_lists_the_others():
    with pytest.raises(AttributeError, match=r"has no rigth\. Its names are ColumnError"):
        _ = mc2.rigth
