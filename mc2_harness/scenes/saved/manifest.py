"""manifest.txt, whose lines are `kind key=value ...`, and the raw tensor files that it vouches for."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from mc2_harness.results.files import replace_file, writing
from mc2_harness.tensors.formats import FORMATS, Format
from mc2_harness.verdict.uploads import as_bytes

NAME = "manifest.txt"
_FIRST_LINE = "mc2-manifest version=1"
_LAST_LINE = "end"


class BadFile(Exception):
    """A saved file is missing, cut, changed or stale."""


@dataclass(frozen=True)
class Line:
    kind: str
    fields: dict[str, str]

    @classmethod
    def of(cls, kind: str, /, **fields: object) -> "Line":
        """Leaves out the fields that are None."""
        return cls(kind, {key: _spelled(value) for key, value in fields.items() if value is not None})

    def __str__(self) -> str:
        return " ".join([self.kind, *(f"{key}={value}" for key, value in self.fields.items())])

    def __getitem__(self, key: str) -> str:
        if key not in self.fields:
            raise BadFile(f"the manifest's line {str(self)!r} has no {key}")
        return self.fields[key]

    @property
    def format(self) -> Format:
        if self["format"] not in FORMATS:
            raise BadFile(f"the manifest names an unknown format, {self['format']!r}")
        return FORMATS[self["format"]]

    @property
    def shape(self) -> list[int]:
        """In elements, even if two share a byte."""
        return self.numbers("shape")

    def numbers(self, key: str) -> list[int]:
        texts = self[key].split(",")
        if not all(text.isdecimal() and len(text) < 19 for text in texts):
            raise BadFile(f"the manifest's {key}={self[key]} is not made of whole numbers")
        return list(map(int, texts))


def _spelled(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_spelled, value))
    return str(int(value) if isinstance(value, bool) else value)


@dataclass(frozen=True)
class Manifest:
    folder: Path
    lines: Sequence[Line]

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / NAME
        texts = _content(path).decode(errors="replace").splitlines()
        if texts[:1] != [_FIRST_LINE]:
            raise BadFile(f"{path} does not begin with {_FIRST_LINE!r}")
        if texts[-1] != _LAST_LINE:
            raise BadFile(f"{path} is cut short")
        split = (text.split(" ") for text in texts[1:-1])
        lines = [Line(kind, dict(word.partition("=")[::2] for word in words)) for kind, *words in split]
        return cls(folder, lines)

    def write(self) -> None:
        texts = [_FIRST_LINE, *map(str, self.lines), _LAST_LINE, ""]
        replace_file(self.folder / NAME, "\n".join(texts).encode())

    def all(self, kind: str) -> list[Line]:
        return [line for line in self.lines if line.kind == kind]

    def one(self, kind: str) -> Line:
        if len(found := self.all(kind)) != 1:
            raise BadFile(f"{self.folder / NAME} needs one {kind!r} line")
        return found[0]

    def replacing(self, kinds: Iterable[str], lines: Iterable[Line]) -> "Manifest":
        dropped = set(kinds)
        return Manifest(self.folder, [*(line for line in self.lines if line.kind not in dropped), *lines])

    def load(self, line: Line) -> Tensor:
        """The stored tensor of a line with a file, a format and a shape, and perhaps a checksum."""
        path = self.folder / line["file"]
        *leading, last = line.shape
        tensor = read_tensor(
            path, line.format.stored, [*leading, (last + 1) // 2 if line.format.bits == 4 else last]
        )
        if "crc32" in line.fields and checksum(tensor) != line["crc32"]:
            raise BadFile(f"{path} has changed since it was saved")
        return tensor


def lists(folder: Path, kind: str) -> bool:
    """Whether the folder has a manifest, whole or not, with a line of this kind."""
    return (folder / NAME).is_file() and f"\n{kind} ".encode() in _content(folder / NAME)


def checksum(tensor: Tensor) -> str:
    return f"{zlib.crc32(as_bytes(tensor).numpy().data):08x}"


def element_shape(stored: Tensor, number_format: Format) -> list[int]:
    *leading, last = stored.shape
    return [*leading, 2 * last if number_format.bits == 4 else last]


def write_tensor(path: Path, stored: Tensor) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(as_bytes(stored).numpy().data)


def read_tensor(path: Path, dtype: torch.dtype, shape: Sequence[int] | None = None) -> Tensor:
    """Flat, if no shape is expected."""
    content = _content(path)
    shape = [len(content) // dtype.itemsize] if shape is None else shape
    if len(content) != (expected := prod(shape) * dtype.itemsize):
        raise BadFile(f"{path} has {len(content)} bytes, expected {expected}")
    return (
        torch.frombuffer(bytearray(content), dtype=dtype).view(*shape)
        if content
        else torch.empty(*shape, dtype=dtype)
    )


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BadFile(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise BadFile(f"{str(path)!r} cannot be the name of a file") from None
