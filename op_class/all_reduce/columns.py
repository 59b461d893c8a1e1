"""The columns that only some versions of MatmulAllReduce have, and their cells for a point."""

from typing import Annotated, Any

from pydantic import Field

from mc2_harness.cases.columns import Switch
from op_class.parts.named_tensors import SpareDtype, SpareRange, SpareShape, named_cells

IsX3 = Annotated[Switch, Field(description="Every rank adds its x3 before the sum.")]
X3Shape = Annotated[SpareShape, Field(description="The same as the output's shape.")]
X3Dtype = Annotated[SpareDtype, Field(description="The same as the output's dtype.")]
X3Range = Annotated[SpareRange, Field(description="(low, high) of x3.")]

IsPerToken = Annotated[Switch, Field(description="Multiply each row of x1 @ x2 by its own scale.")]
PerTokenShape = Annotated[SpareShape, Field(description="The shape of x1's scale: [M] or [B*S].")]
PerTokenDtype = Annotated[SpareDtype, Field(description="The dtype of x1's scale: fp32.")]
PerTokenRange = Annotated[SpareRange, Field(description="(low, high) of x1's scale.")]

IsCommQuant = Annotated[
    Switch,
    Field(description="Communicate in int8. The tool computes the two commquant scales from the data."),
]
TermScaleShape = Annotated[
    SpareShape, Field(description="The shape of the scale for each rank's result: [N] or [1,N].")
]
SumScaleShape = Annotated[SpareShape, Field(description="The shape of the scale for the sum: [N] or [1,N].")]
CommScaleDtype = Annotated[SpareDtype, Field(description="The same as the output's dtype: fp16 or bf16.")]


def row_axes(choices: dict[str, Any]) -> tuple[int, ...]:
    """The axes of x1 before K."""
    return (choices["batch"], choices["m"]) if choices["batch"] else (choices["m"],)


def x3_cells_for(choices: dict[str, Any], value_range: tuple[int, int] = (-1, 1)) -> dict[str, object]:
    shape, dtype = (*row_axes(choices), choices["n"]), choices["out"] or choices["dtype"]
    return {"is_x3": bool(choices["x3"]), **named_cells("x3", shape, dtype, value_range)}


def pertoken_cells_for(choices: dict[str, Any]) -> dict[str, object]:
    rows = (choices["batch"] or 1) * choices["m"]
    return {
        "is_pertoken": bool(choices["pertoken"] or choices["blocking"]),
        **named_cells("pertoken_scale", [rows], "fp32", (0.5, 2)),
    }


def commquant_cells_for(choices: dict[str, Any]) -> dict[str, object]:
    cells: dict[str, object] = {"is_commquant": bool(choices["commquant"])}
    for name in ("commquant_scale1", "commquant_scale2"):
        cells |= {f"{name}_shape": [choices["n"]], f"{name}_dtype": choices["out"]}
    return cells
