"""The inputs of a failed case, in a file for each rank that also holds the case."""

from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from mc2_harness.captures.folder import FORMAT_VERSION, refuse_newer
from mc2_harness.cases.case import Case
from mc2_harness.errors import InputError
from mc2_harness.tensors.specs import HostInputs

KEPT_FILES = "inputs*.safetensors"


class Kept(NamedTuple):
    case: Case
    """With its flags and its ranks in its cells."""
    flags: str
    """Those of its run that a replay may need too."""


def kept_file(folder: Path, rank: int) -> Path:
    return folder / f"inputs{rank}.safetensors"


def write_kept(path: Path, kept: Kept, inputs: HostInputs) -> None:
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "case": kept.case.model_dump_json(),
        "flags": kept.flags,
    }
    path.write_bytes(save({name: each.contiguous().clone() for name, each in inputs.items()}, metadata))


def read_kept(path: Path) -> Kept:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
        refuse_newer(path, int(metadata["format_version"]))
        return Kept(Case.model_validate_json(metadata["case"]), metadata["flags"])
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} is damaged, or is not from a failed case") from error
