"""What is listed here has been offered to users. A name may be added, but none may be removed or changed."""

import inspect

import mc2_harness as mc2
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.trace import Trace
from tests.tool import ROOT

NAMES = (
    "ColumnError Example Operator Pairs addend capture choice data factor given left process_group "
    "register right run size"
)
HOOKS = {
    "inputs": "self rank",
    "golden": "self x ops",
    "fused": "self x kernels group",
    "prepare": "self x kernels group",
    "check": "self",
    "pairs": "self rank",
    "buffer_bytes": "self chip",
    "runs_on": "self chip",
    "warnings": "self",
    "cells": "point",
    "point": "self",
}
DATA = (
    "changes_routing chips entry examples illegal models opaque_outputs options ranks routing_round "
    "own_communicator sizes uses_groups"
)
REFERENCE = (ROOT / "docs/python.md").read_text()


def parameters(function):
    return " ".join(inspect.signature(function).parameters)


def test_the_public_names_are_these_and_are_in_the_reference():
    assert sorted(mc2.__all__) == NAMES.split()
    assert all(getattr(mc2, name) and f"`{name}`" in REFERENCE for name in NAMES.split())


def test_an_operator_has_only_what_its_author_writes():
    members = {name for name in vars(mc2.Operator) if not name.startswith(("_", "model_"))}
    assert members == {*HOOKS, *DATA.split()}
    assert {hook: parameters(getattr(mc2.Operator, hook)) for hook in HOOKS} == HOOKS
    assert all(f"`{name}" in REFERENCE for name in members)


def test_tracing_knows_every_step_by_the_same_parameters():
    steps = [name for name, step in vars(SmallOps).items() if inspect.isfunction(step) and name[0] != "_"]
    assert {"matmul", "apply", "prefix"} < set(steps)
    for name in steps:
        assert parameters(getattr(Trace, name)) == parameters(getattr(SmallOps, name)), name
