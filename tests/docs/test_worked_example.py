"""The numbers with which the manual explains a noise unit."""

import re

import torch

from mc2_harness.golden.noise import rounding_variance
from mc2_harness.tensors.formats import BF16
from mc2_harness.verdict.thresholds import ELEMENT_UNITS
from tests.tool import ROOT


def test_its_errors_are_those_that_the_verdict_would_find():
    page = (ROOT / "docs/verdict.md").read_text("utf-8")
    truth = torch.tensor(float(re.search(r"whose truth is (\d\.\d+)", page)[1]), dtype=torch.float64)
    unit = rounding_variance(truth, BF16).sqrt()
    rows = re.findall(r"^\| (\d\.\d+) \| ([\d.]+) \| (passes|fails)", page, re.MULTILINE)
    assert f"{unit:.4f} here" in page and len(rows) == 3
    for given, shown, verdict in rows:
        error = abs(torch.tensor(float(given)).bfloat16().double() - truth) / unit
        assert (f"{error:.1f}", verdict) == (shown, "passes" if error <= ELEMENT_UNITS else "fails")
