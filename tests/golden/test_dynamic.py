import pytest
import torch

from mc2_harness.golden.dynamic import exact_rows
from mc2_harness.tensors.formats import E4M3, INT4, INT8


@pytest.mark.parametrize(
    ("codes", "row", "expected", "ties"),
    [
        (INT8, [-2, 1, 0.3], [-127, 64, 19], [False, True, False]),
        (INT4, [7, -2.5, 2.4], [7, -2, 2], [False, True, False]),
        (E4M3, [448, 17, -21.5], [448, 16, -22], [False, True, False]),
    ],
)
def test_only_a_code_at_a_tie_is_uncertain(codes, row, expected, ties):
    rows = exact_rows(torch.tensor([row], dtype=torch.float64), codes)
    assert (rows.codes.tolist(), (rows.tie_variance > 0).tolist()) == ([expected], [ties])
    assert rows.scales.item() == pytest.approx(abs(row[0]) / codes.largest)


def test_zeros_are_checked_and_rows_without_a_scale_are_not():
    rows = exact_rows(torch.tensor([[0, 0], [1, torch.nan], [1, torch.inf], [0, 1e-38]]).double(), INT8)
    assert rows.undefined.flatten().tolist() == [False, True, True, True]
    assert not rows.codes.any()
