"""Reads back a case that we saved, and gives the verdict on the results beside it."""

from pathlib import Path

from torch import Tensor

from mc2_harness.engine.config import RunConfig
from mc2_harness.golden.values import Value
from mc2_harness.results.record import Result, Status
from mc2_harness.scenes.saved import manifest
from mc2_harness.scenes.saved.agreement import together
from mc2_harness.scenes.saved.folder import CaseFolder
from mc2_harness.scenes.saved.manifest import BadFile, Line, checksum, read_tensor
from mc2_harness.scenes.saved.saved_verdict import judge_saved
from mc2_harness.verdict.calls import Call


class SavedCase:
    """Its methods raise BadFiles. A `version` is one of `folder.RESULTS`."""

    def __init__(self, folder: CaseFolder, config: RunConfig) -> None:
        self.folder = folder
        self._standard = config.standard
        folder.case.rank.phase("reading saved files")
        with together(folder.case.group):
            self.manifest = folder.input_manifest()
            self._inputs = folder.load_inputs(self.manifest)
            self._recorded = recorded = folder.output_manifest(self.manifest.one("case"))
            self.cascade = {
                line["name"]: Value(recorded.load(line), line.format) for line in recorded.all("cascade")
            }
            if self.cascade.keys() != {line["name"] for line in self.manifest.all("output")}:
                raise BadFile(f"{folder.outputs / manifest.NAME} does not list the cascade's outputs")

    def has(self, version: str) -> bool:
        return any(self.folder.file_of(version, name).exists() for name in self.cascade)

    def has_fresh(self, version: str) -> bool:
        return any(self._is_new(version, name) or self._our_line(version, name) for name in self.cascade)

    def has_foreign(self, version: str) -> bool:
        """Whether another program has written a result since the inputs were saved."""
        return any(self._is_new(version, name) and not self._our_line(version, name) for name in self.cascade)

    def adopt(self, version: str, source: Path) -> None:
        """Moves in the results that our program left. Recording them first keeps any from looking foreign."""
        folder = self.folder
        paths = {name: folder.file_of(version, name) for name in self.cascade}
        with together(folder.case.group):
            outputs = {
                name: Value(self._read(name, source / path.name), self.cascade[name].format)
                for name, path in paths.items()
            }
            times = {name: (source / path.name).stat().st_mtime_ns for name, path in paths.items()}
            vouched = folder.vouch_for(version, outputs)
            lines = [Line.of(version, **line.fields, written=times[line["name"]]) for line in vouched]
            folder.record([version], lines, like=self.manifest)
            self._recorded = folder.output_manifest(self.manifest.one("case"))
            for path in paths.values():
                (source / path.name).replace(path)

    def judge(self, version: str) -> Result:
        with together(self.folder.case.group):
            outputs = {name: self._result(version, name) for name in self.cascade}
        call = Call(is_probe=False, inputs=self._inputs, outputs=outputs, cascade=self.cascade)
        result = judge_saved(self.folder.case, call, self._standard)
        if result.status is Status.PASS and self.folder.case.group.anyone(self.has_foreign(version)):
            with together(self.folder.case.group):
                self._refuse_leftovers(version)
        return result

    def _refuse_leftovers(self, version: str) -> None:
        """A program that wrote only some results must not pass on ours."""
        for line in self._recorded.all(version):
            path = self.folder.file_of(version, line["name"])
            if line.fields.get("written") == str(path.stat().st_mtime_ns):
                raise BadFile(
                    f"{path} is from an earlier run: another program replaced only some of the results"
                )

    def _result(self, version: str, name: str) -> Tensor:
        path = self.folder.file_of(version, name)
        tensor, ours = self._read(name, path), self._our_line(version, name)
        if not ours and not self._is_new(version, name):
            raise BadFile(f"{path} is stale: it is older than the inputs")
        if ours and ours["device"] == "cpu" != self.folder.case.device.name:
            raise BadFile(f"{path} was computed on the cpu device, so it says nothing about an NPU")
        return tensor

    def _read(self, name: str, path: Path) -> Tensor:
        like = self.cascade[name].data
        return read_tensor(path, like.dtype, like.shape)

    def _is_new(self, version: str, name: str) -> bool:
        path = self.folder.file_of(version, name)
        return (
            path.exists()
            and path.stat().st_mtime_ns >= (self.folder.inputs / manifest.NAME).stat().st_mtime_ns
        )

    def _our_line(self, version: str, name: str) -> Line | None:
        """The manifest's line, if the file is still as we wrote it."""
        try:
            found = checksum(self._read(name, self.folder.file_of(version, name)))
            lines = self._recorded.all(version)
            return next((line for line in lines if (line["name"], line["crc32"]) == (name, found)), None)
        except BadFile:
            return None
