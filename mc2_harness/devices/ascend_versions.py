"""The versions of the installed CANN and driver. Needs no torch, so the uploader can ask too."""

import os
import re
from pathlib import Path


def ascend_versions() -> dict[str, str | None]:
    home = Path(os.environ.get("ASCEND_HOME_PATH", "/usr/local/Ascend/ascend-toolkit/latest"))
    compiler = home / "compiler/version.info"
    return {
        "cann": _field(compiler, "Version"),
        "cann_timestamp": _field(compiler, "timestamp"),
        "driver": _field(Path("/usr/local/Ascend/driver/version.info"), "Version"),
    }


def _field(version_info: Path, key: str) -> str | None:
    if not os.access(version_info, os.R_OK):
        return None
    found = re.search(rf"^{key}=(.*)$", version_info.read_text(errors="replace"), re.MULTILINE)
    return found[1].strip() if found else None


def custom_operator_folders() -> list[Path]:
    """Where CANN finds operator packages that replace its own."""
    folders = [Path(each) for each in os.environ.get("ASCEND_CUSTOM_OPP_PATH", "").split(os.pathsep) if each]
    if opp := os.environ.get("ASCEND_OPP_PATH"):
        folders.append(Path(opp, "vendors"))
    return list(dict.fromkeys(folders))
