"""Folds choices that depend on each other into one option, so that all options can be combined freely."""

from typing import Any

from mc2_harness import Operator
from mc2_harness.op_interface.space import Point

OFF_ON = (False, True)
# What a mode can choose. A choice that it leaves out is off.
_CHOICES = (
    "dtype",  # of x1, and of x2 if there is no dtype2
    "dtype2",
    "out",  # the output's dtype
    "blocking",  # "per_block" or "mx": the scales cover blocks of both operands
    "mx",  # the one operand has MX scales
    "scale",  # the dtype of x2's scale
    "form",  # the shape of x2's scale: one of SCALE_FORMS
    "group",  # the rows of x2 that share a scale
    "offset",
    "codes",  # the dtype to which the kernel quantises x1
    "smooth",
    "per_tensor",
    "pertoken",
    "per_tile",  # fp8 communication
    "commquant",  # int8 communication
    "bias",
    "transposed",
)


class Mode(str):
    """The value of an option called "mode". As text it is a label, such as e4m3fn_bf16_bias."""

    choices: dict[str, Any]

    @classmethod
    def of(cls, **choices: Any) -> "Mode":
        made = {name: value for name, value in sorted(choices.items()) if value}
        if unknown := made.keys() - _CHOICES:
            raise TypeError(f"a mode has no choice called {', '.join(sorted(unknown))}")
        words = [str(value).removeprefix("fp8_") for value in made.values() if value is not True]
        mode = cls("_".join([*words, *(name for name, value in made.items() if value is True)]))
        mode.choices = made
        return mode


def unfolded(point: Point) -> dict[str, Any]:
    """The point's sizes and options, and every choice of its mode."""
    return {**dict.fromkeys(_CHOICES), **point, **(point["mode"].choices if "mode" in point else {})}


def folded(op: type[Operator], choices: Point) -> Point:
    """The point in which those choices that are no size or option of their own make up the mode."""
    own = {name: value for name, value in choices.items() if name in op.sizes or name in op.options}
    mode = Mode.of(**{name: value for name, value in choices.items() if name not in own})
    return own | ({"mode": mode} if "mode" in op.options else {})


def rounded_up(size: int, multiple: int) -> int:
    return size + -size % multiple
