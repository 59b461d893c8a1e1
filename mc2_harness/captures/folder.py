"""The files of a capture. Each rank has a folder, with a list of its calls and a file for each tensor."""

import hashlib
import json
import re
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import BaseModel, Field
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from mc2_harness.errors import InputError
from mc2_harness.verdict.uploads import as_bytes

FORMAT_VERSION = 1
CALLS = "calls.jsonl"
TENSOR_KEY = "tensor"


class Header(BaseModel):
    """The first line of calls.jsonl."""

    format_version: int = FORMAT_VERSION
    rank: int
    world_size: int


class SavedTensor(BaseModel):
    digest: Annotated[str, Field(pattern="^[0-9a-f]*$")] = ""
    """It names the file. Empty if the call is not saved."""
    shape: tuple[int, ...]
    dtype: str
    transposed: bool = False
    """Whether the kernel got it as a view with the last two axes swapped. The file is never so."""
    strides: tuple[int, ...] = ()
    """Set if it was neither contiguous nor such a view."""


class SavedCall(BaseModel):
    """Each further line."""

    kernel: str
    group: str
    """Its communicator. The n-th call on one is the same call on each of its ranks."""
    settings: dict[str, Any]
    tensors: dict[str, SavedTensor]
    not_saved: str = ""
    """Why its tensors have no files."""


def rank_folder(capture: Path, rank: int) -> Path:
    return capture / f"rank{rank}"


def tensor_file(folder: Path, digest: str) -> Path:
    return folder / f"{digest}.safetensors"


def digest_of(tensor: Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    digest.update(as_bytes(tensor).numpy().data)
    return digest.hexdigest()[:32]


def is_capture(folder: Path) -> bool:
    return any(folder.glob(f"rank*/{CALLS}"))


def read_capture(capture: Path) -> list[list[SavedCall]]:
    """The calls of each rank. A capture that lacks a rank is refused."""
    folders = [
        path.parent for path in capture.glob(f"rank*/{CALLS}") if re.fullmatch(r"rank\d+", path.parent.name)
    ]
    sizes = {read_rank(folder)[0].world_size for folder in folders}
    if len(sizes) != 1:
        raise InputError(f"the ranks in {capture} are not from one capture")
    [size] = sizes
    for rank in range(size):
        if (folder := rank_folder(capture, rank)) not in folders or read_rank(folder)[0].rank != rank:
            raise InputError(f"{capture} lacks rank {rank} of {size}: copy every rank's folder into it")
    return [read_rank(rank_folder(capture, rank))[1] for rank in range(size)]


@lru_cache(maxsize=1024)
def read_rank(folder: Path) -> tuple[Header, list[SavedCall]]:
    path = folder / CALLS
    try:
        first, *lines = path.read_bytes().splitlines()
        refuse_newer(path, json.loads(first)["format_version"])
        return Header.model_validate_json(first), list(map(SavedCall.model_validate_json, lines))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} is damaged, or is not from a capture") from error


def refuse_newer(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {version}, and this mc2-test reads up to {FORMAT_VERSION}: upgrade it"
        )


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def read_tensor(folder: Path, saved: SavedTensor) -> Tensor:
    path = tensor_file(folder, saved.digest)
    tensor = read_tensors(path).get(TENSOR_KEY, torch.empty(0))
    if digest_of(tensor) != saved.digest:
        raise InputError(f"{path} has changed since it was captured")
    return tensor
