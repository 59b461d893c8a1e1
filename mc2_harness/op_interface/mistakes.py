"""An error in an operator's own code, told in one line that names the class and the place."""

import contextlib
import importlib
import traceback
from collections.abc import Iterator
from pathlib import Path

import pydantic
import torch

from mc2_harness.cases.columns import ColumnError

_LIBRARIES = (torch, pydantic, importlib)
_NOT_THE_AUTHORS = (
    *(f"{Path(str(each.__file__)).parent}/" for each in _LIBRARIES),
    f"{Path(__file__).parents[1]}/",
    contextlib.__file__,
    "<",
)


class OperatorError(ColumnError):
    """The operator is at fault, and not the case."""

    def __init__(self, message: str) -> None:
        super().__init__(None, message)


@contextlib.contextmanager
def blaming(op: type, hook: str) -> Iterator[None]:
    """Turns what a hook raises into an OperatorError, unless it is about the case's cells."""
    try:
        yield
    except ColumnError:
        raise
    except Exception as error:
        frame = authors_frame(error)
        place = f" ({Path(frame.filename).name}, line {frame.lineno})" if frame else ""
        raise OperatorError(f"{op.__name__}.{hook}{place}: {one_line(error)}") from error


def authors_frame(error: BaseException) -> traceback.FrameSummary | None:
    """The innermost frame that is in neither this tool nor the libraries that it calls."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return next((frame for frame in frames if not frame.filename.startswith(_NOT_THE_AUTHORS)), None)


def one_line(error: BaseException) -> str:
    first_paragraph = str(error).strip().partition("\n\n")[0]
    return " ".join(f"{type(error).__name__}: {first_paragraph}".split()).removesuffix(":")
