"""Folds choices that depend on each other into one option, so that all options can be combined freely."""

from collections import defaultdict
from typing import Any

from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.space import Point

OFF_ON = (False, True)
OFF_OFF_ON_ON = (False, False, True, True)


class Mode(str):
    """The value of an option called "mode". As text it is a label, such as e4m3fn_bf16_bias."""

    choices: dict[str, Any]

    @classmethod
    def of(cls, **choices: Any) -> "Mode":
        made = {name: value for name, value in sorted(choices.items()) if value}
        words = [str(value).removeprefix("fp8_") for value in made.values() if value is not True]
        mode = cls("_".join([*words, *(name for name, value in made.items() if value is True)]))
        mode.choices = made
        return mode

    @classmethod
    def cycling(cls, **choices: Any) -> tuple["Mode", ...]:
        """One mode for each entry of the longest tuple. Shorter tuples repeat, and other values stay."""
        lists = {name: value if isinstance(value, tuple) else (value,) for name, value in choices.items()}
        return tuple(
            cls.of(**{name: values[index % len(values)] for name, values in lists.items()})
            for index in range(max(map(len, lists.values())))
        )


def unfolded(point: Point) -> defaultdict[str, Any]:
    """A point with its mode's choices beside the others. What it leaves out is None."""
    return defaultdict(lambda: None, {**point, **(point["mode"].choices if "mode" in point else {})})


def folded(op: type[Operator], choices: Point) -> Point:
    """The point in which those choices that are no size or option of their own make up the mode."""
    own = {name: value for name, value in choices.items() if name in op.sizes or name in op.options}
    mode = Mode.of(**{name: value for name, value in choices.items() if name not in own})
    return own | ({"mode": mode} if "mode" in op.options else {})


def rounded_up(size: int, multiple: int) -> int:
    return size + -size % multiple
