"""How an operator appears in bin_path and to the C++ programs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class Argument(NamedTuple):
    """One argument of `<symbol>GetWorkspaceSize`. A tensor that the case lacks is passed as NULL.

    A "tensor" is passed as its logical view, and a "stored" one as it lies in memory. A "dense" one is a
    copy of the view, in row-major order. "scratch" is an output that nobody reads: a format, then its sizes.
    """

    type: Literal[
        "tensor",
        "stored",
        "dense",
        "tensors",
        "scratch",
        "integer",
        "integers",
        "double",
        "text",
        "group",
        "null",
    ]
    value: object = ""


class OutputFiles(NamedTuple):
    """Each version of an output, as a path from output/{rank}/. `{rank}` and `{bin_name}` are filled in."""

    reference: str
    cascade: str
    program: str
    fused: str

    @classmethod
    def called(cls, stem: str) -> "OutputFiles":
        return cls(f"{stem}_cpu.bin", f"{stem}_hccl.bin", f"{stem}_npu.bin", f"{stem}.bin")


@dataclass(frozen=True)
class SavedForm:
    """Of one row on one rank."""

    golden: Mapping[str, object] = field(default_factory=dict)
    """The `family` of the C++ golden, and its options."""
    arguments: Sequence[Argument] = ()
    symbol: str = ""
    """If it is not the operator's name."""
    in_place: Mapping[str, str] = field(default_factory=dict)
    """For each output that the symbol writes into an input: that input."""
    no_call: str = "its C signature is not known for sure"
    """Why there are no arguments."""
    files: Mapping[str, OutputFiles] = field(default_factory=dict)
    """For the outputs whose files are not simply called after them."""
    copies: Mapping[str, str] = field(default_factory=dict)
    """Further established files, as paths from input/{rank}/, each with the input that it holds."""
    counts: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Lists that the kernel takes as arguments, and that the established tool saves among the inputs."""
    count_dtype: str = "int64"
    reference_in_output_dtype: bool = False
    bin_name: str = ""
    """If it is not the case's name."""
    ranges: object = ()
    """The cell that MC2.csv repeats."""

    def files_of(self, output: str) -> OutputFiles:
        return self.files.get(output) or OutputFiles.called(output)
