"""A --waivers file: the known failures that do not turn a run red."""

import sys
from datetime import date
from pathlib import Path

from pydantic import ValidationError

from mc2_harness.devices.choice import CHIPS
from mc2_harness.errors import InputError, did_you_mean
from mc2_harness.results.record import Waiver, Waivers

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read_waivers(path: Path) -> Waivers:
    try:
        content = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}") from None
    tables = content.pop("waiver", [])
    if content or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise InputError(f"{path}: found {next(iter(content), 'waiver')!r}, expected only [[waiver]] tables")
    waivers = [_waiver(table, f"{path}, waiver {number}") for number, table in enumerate(tables, 1)]
    return Waivers(tables=waivers, day=date.today())


def _waiver(table: dict[str, object], place: str) -> Waiver:
    keys = list(Waiver.model_fields)
    for key in (key for key in table if key not in keys):
        hint = did_you_mean(key, keys) or f" The keys are {', '.join(keys)}."
        raise InputError(f"{place}: unknown key {key!r}.{hint}")
    try:
        waiver = Waiver.model_validate(table)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{place}, {first['loc'][0]}: {first['msg']}") from None
    if waiver.chip not in (None, *CHIPS):
        raise InputError(f"{place}, chip: found {waiver.chip!r}, expected one of {', '.join(CHIPS)}")
    return waiver
