"""What a run tests: the versions, the user's files, and all other code that is loaded on the way."""

import hashlib
import importlib.metadata
import os
import platform
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from mc2_harness import __version__
from mc2_harness.devices.ascend_versions import ascend_versions, custom_operator_folders
from mc2_harness.engine.config import RunConfig
from mc2_harness.errors import InputError
from mc2_harness.results.loaded_code import LOADED, LoadedFile, note_loaded, read_loaded
from mc2_harness.results.plans import digest_of
from mc2_harness.results.record import RunInfo
from mc2_harness.results.run_writer import RunWriter

_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
# These are large, and no kernel under test lives in them.
_LIBRARIES = ("torch", "numpy", "scipy", "sympy", "mpmath", "pandas", "pydantic", "openpyxl", "rich")
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_OWN_CODE = [Path(__file__).parents[2] / name for name in ("mc2_harness", "op_class", "mc2_test.py")]
_OWN_CODE.append(Path(sysconfig.get_path("scripts"), "mc2-test"))

_watchers: list["Watcher"] = []


def versions_of(config: RunConfig) -> dict[str, str | None]:
    """Those that are known before torch is imported. They mean the same on every server."""
    plugins = [_file_digest(Path(each)) or each for each in config.plugins]
    custom = [
        (str(path.relative_to(folder)), _file_digest(path))
        for folder in (custom_operator_folders() if config.device == "npu" else ())
        for path in sorted(folder.rglob("*"))
        if path.is_file() and path.suffix != ".pyc"
    ]
    versions = {
        "label": config.label,
        "mc2_test": __version__,
        "python": platform.python_version(),
        "kernels": config.kernels and _file_digest(config.kernels),
        "plugins": " ".join(plugins),
        "custom_ops": custom and digest_of(ascii(custom).encode()),
    }
    return {name: str(version) for name, version in versions.items() if version}


def setup_of(config: RunConfig) -> dict[str, str | None]:
    """What else decides which code this server loads."""
    setup = {name: _installed_version(name) for name in ("torch", "torch_npu", "numpy")}
    for name in ("PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "ASCEND_HOME_PATH"):
        folders = filter(None, os.environ.get(name, "").split(os.pathsep))
        setup[name] = os.pathsep.join(dict.fromkeys(map(os.path.realpath, folders)))
    files = [str(each) for each in (config.kernels, *config.plugins) if each]
    setup["the place of --kernels or --plugin"] = os.pathsep.join(map(os.path.realpath, files))
    return {name: value and ascii(value)[1:-1] for name, value in (setup | ascend_versions()).items()}


def first_change(folder: Path, earlier: RunInfo, current: RunInfo) -> str | None:
    """Why the earlier run's results do not hold for the current build."""
    if earlier.format_version == 1 or not (folder / LOADED).is_file():
        return "it does not record its build"
    names = ("label", "mc2_test", "python", "kernels", "plugins", "custom_ops")
    changed = [name for name in names if earlier.versions.get(name) != current.versions.get(name)]
    changed += [name for name in current.setup if earlier.setup.get(name) != current.setup[name]]
    changed += [file.path for file in read_loaded(folder) if _file_digest(Path(file.path)) != file.digest]
    return f"{changed[0]} has changed since then" if changed else None


@contextmanager
def watching(run: RunWriter, config: RunConfig) -> Iterator["Watcher"]:
    """Notes the code that this process loads, and the workers that are forked from it."""
    _add_hook()
    watcher = Watcher(run)
    if config.kernels:
        watcher.note(config.kernels)
    _watchers.append(watcher)
    try:
        yield watcher
    finally:
        _watchers.remove(watcher)


class Watcher:
    def __init__(self, run: RunWriter) -> None:
        self._run = run
        self._started = time.time()
        self._temporary = Path(tempfile.gettempdir())
        self._seen: set[tuple[int, str]] = set()
        self._checked_size = 0
        (run.folder / LOADED).touch()

    def note(self, name: str | bytes | os.PathLike[str]) -> None:
        # A worker notes a file again, since it may have changed before that worker loaded it.
        if (key := (os.getpid(), os.fsdecode(name))) in self._seen:
            return
        self._seen.add(key)
        path = Path(key[1]).absolute()
        package = next(
            (path.parts[i + 1] for i, x in enumerate(path.parts[:-1]) if x in _PACKAGE_FOLDERS), None
        )
        if package in _LIBRARIES or (not package and path.is_relative_to(_STANDARD_LIBRARY)):
            return
        if not (digest := _file_digest(path)):
            return
        # Libraries write code of their own into temporary folders.
        if not (path.is_relative_to(self._temporary) and self._is_new(path)):
            is_local = not package and not any(map(path.is_relative_to, _OWN_CODE))
            note_loaded(self._run.folder, LoadedFile(str(path), digest, is_local))

    def check(self) -> None:
        """Call it before a result is recorded. One run holds the results of one build."""
        if (size := (self._run.folder / LOADED).stat().st_size) == self._checked_size:
            return
        self._checked_size, files = size, read_loaded(self._run.folder)
        digests: dict[str, str] = {}
        for file in files:
            if digests.setdefault(file.path, file.digest) != file.digest:
                raise InputError(f"{file.path} changed during the run, so the run stops: start it again")
        if local := sorted({file.digest for file in files if file.is_local}):
            self._run.note_versions({"local_code": digest_of(" ".join(local).encode())})

    def _is_new(self, path: Path) -> bool:
        """A file that was edited is in an old folder. A library makes a new one."""
        inside = path.relative_to(self._temporary).parts[0]
        return min(each.stat().st_mtime for each in (path, self._temporary / inside)) >= self._started


@cache
def _add_hook() -> None:
    """Python cannot remove such a hook, so there is one for the whole process."""
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("exec", "import", "open", "ctypes.dlopen", "subprocess.Popen") or not _watchers:
        return
    name = arguments[1 if event == "import" else 0]
    if event == "exec":
        name = getattr(name, "co_filename", None)
    elif event == "open" and not (str(name).endswith(".py") and arguments[1] in ("r", "rb")):
        return
    if isinstance(name, str | bytes | os.PathLike):
        # The code that loads the file must not see our trouble. A full disk also stops the record.
        with suppress(OSError, ValueError):
            _watchers[-1].note(name)


def _file_digest(path: Path) -> str | None:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return None
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()[:16]


def _installed_version(package: str) -> str | None:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None
