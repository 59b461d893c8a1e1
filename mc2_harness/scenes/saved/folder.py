"""One rank's files in bin_path/{case_name}/."""

import hashlib
import json
import os
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from mc2_harness.cases.files import ROUTING_FILE, digest_of
from mc2_harness.cases.names import folder_name
from mc2_harness.engine.config import RunConfig
from mc2_harness.golden.values import Outputs, Value
from mc2_harness.op_interface.extras import extras_of
from mc2_harness.op_interface.placement import layout_of
from mc2_harness.results.files import writing
from mc2_harness.scenes.saved import manifest
from mc2_harness.scenes.saved.manifest import BadFile, Line, Manifest, checksum, element_shape, write_tensor
from mc2_harness.tensors.formats import E8M0, FORMATS, INT4
from mc2_harness.tensors.specs import HostInputs, TensorSpec
from mc2_harness.verdict.rank_case import RankCase

BIN_PATH = "bin_path"
# The versions of an output that a kernel gave: through a C++ program, and through Python.
RESULTS = ("program", "fused")


class CaseFolder:
    def __init__(self, case: RankCase, config: RunConfig) -> None:
        self.case = case
        operator, self.rank = case.operator, case.group.rank
        self._chip = case.device.chip or config.soc
        self.form = extras_of(operator).saved_form(self.rank, self._chip)
        self.path = config.out / BIN_PATH / folder_name(operator.case_name)
        self.inputs = self.path / "input" / str(self.rank)
        self.outputs = self.path / "output" / str(self.rank)
        cells = json.dumps(
            operator.model_dump(
                exclude_defaults=True, exclude={"stress", "weight_same", "graph_type", "arithmetic"}
            ),
            sort_keys=True,
        )
        if path := getattr(operator, ROUTING_FILE, None):
            cells += digest_of(path)
        fingerprint = hashlib.sha256(f"{operator.name} {cells}".encode()).hexdigest()[:16]
        self._identity = Line.of(
            "case",
            op=operator.name,
            fingerprint=fingerprint,
            world_size=case.group.size,
            weight_same=operator.weight_same,
        )

    @property
    def bin_name(self) -> str:
        return self.form.bin_name or self.case.operator.case_name

    @property
    def has_manifest(self) -> bool:
        return (self.inputs / manifest.NAME).exists() or manifest.lists(self.outputs, "cascade")

    def file_of(self, version: str, output: str) -> Path:
        return Path(os.path.normpath(self.outputs / self._file_name(version, output)))

    def save_inputs(self, inputs: HostInputs, cascade: Outputs) -> None:
        self._set_results_aside(cascade)
        lines = [
            self._identity,
            *(self._save_input(spec, inputs[name]) for name, spec in self.case.specs.items()),
        ]
        for file, name in self.form.copies.items():
            if name in inputs and (self.rank == 0 or "/" not in file):
                write_tensor(self.inputs / file, self.case.specs[name].store(inputs[name]))
        for name, counts in self.form.counts.items():
            write_tensor(
                self.inputs / f"{name}.bin", torch.tensor(counts, dtype=FORMATS[self.form.count_dtype].stored)
            )
        for name, value in cascade.items():
            lines.append(
                self._describe("output", "program", name, value, within=self.form.in_place.get(name))
            )
        self.save_outputs("cascade", cascade)
        Manifest(self.inputs, [*lines, *self._for_the_programs({*inputs, *cascade})]).write()

    def save_outputs(self, version: str, outputs: Outputs, copies: Container[str] | None = None) -> None:
        """`copies`, if known, names the outputs that are only moved, and not computed."""
        for name, value in outputs.items():
            write_tensor(self.file_of(version, name), value.data)
        lines = self.vouch_for(version, outputs)
        if copies is not None:
            lines = [Line.of(version, **line.fields, copy=line["name"] in copies) for line in lines]
        self.record([version], lines)

    def vouch_for(self, version: str, outputs: Outputs) -> list[Line]:
        device = self.case.device.name
        return [
            self._describe(version, version, name, value, crc32=checksum(value.data), device=device)
            for name, value in outputs.items()
        ]

    def record(self, versions: Iterable[str], lines: list[Line], like: Manifest | None = None) -> None:
        """Updates the outputs' manifest, and forgets what it said of another case."""
        identity = like.one("case") if like else self._identity
        try:
            recorded = self.output_manifest(identity)
        except BadFile:
            recorded = Manifest(self.outputs, [identity])
        recorded.replacing(versions, lines).write()

    def input_manifest(self) -> Manifest:
        """Raises BadFile unless it was saved for this very row."""
        saved = Manifest.read(self.inputs)
        if (op := saved.one("case")["op"]) != self._identity["op"]:
            raise BadFile(f"{self.path} is stale: it holds a case of {op} that has the same name")
        if any(saved.one("case")[key] != self._identity[key] for key in ("world_size", "fingerprint")):
            raise BadFile(f"{self.path} is stale: it was saved for other cells, or another number of ranks")
        return saved

    def output_manifest(self, identity: Line) -> Manifest:
        recorded = Manifest.read(self.outputs)
        if recorded.one("case") != identity:
            raise BadFile(f"{self.outputs} is stale: it was not computed from the inputs in {self.inputs}")
        return recorded

    def load_inputs(self, saved: Manifest) -> HostInputs:
        lines = {line["name"]: line for line in saved.all("input")}
        if lines.keys() != self.case.specs.keys():
            raise BadFile(f"{saved.folder / manifest.NAME} does not list this case's inputs")
        return {name: spec.load(saved.load(lines[name])) for name, spec in self.case.specs.items()}

    def remove(self, version: str, outputs: Outputs) -> None:
        with writing(self.outputs):
            for name in outputs:
                self.file_of(version, name).unlink(missing_ok=True)

    def check_arguments(self, saved: Manifest) -> None:
        """Raises BadFile if this chip takes other arguments than those that were saved."""
        tensors = {line["name"] for kind in ("input", "output") for line in saved.all(kind)}
        if saved.all("argument") != Manifest(self.inputs, [*self._for_the_programs(tensors)]).all("argument"):
            raise BadFile(f"{self.path} was saved for another chip: save it here, or with --soc {self._chip}")

    def _set_results_aside(self, outputs: Outputs) -> None:
        """Their age alone would not do: a copy of the folder can make them look newer than the inputs."""
        for path in (self.file_of(version, name) for version in RESULTS for name in outputs):
            with writing(path), suppress(FileNotFoundError):
                path.replace(f"{path}.stale")

    def _file_name(self, version: str, output: str) -> str:
        pattern: str = getattr(self.form.files_of(output), version)
        return pattern.format(rank=self.rank, bin_name=folder_name(self.bin_name))

    def _describe(self, kind: str, version: str, name: str, value: Value, **more: object) -> Line:
        file, shape = self._file_name(version, name), element_shape(value.data, value.format)
        return Line.of(kind, name=name, file=file, format=value.format.name, shape=shape, **more)

    def _save_input(self, spec: TensorSpec, values: Tensor) -> Line:
        stored, file = spec.store(values), f"{spec.name}.bin"
        if spec.format is INT4:
            write_tensor(self.inputs / file, values.mT if spec.transposed else values)
            file = f"packed_{file}"
        write_tensor(self.inputs / file, stored)
        last = len(spec.shape) - 1
        return Line.of(
            "input",
            name=spec.name,
            file=file,
            format=spec.format.name,
            shape=tuple(stored.shape) if spec.format is E8M0 else spec.stored_shape,
            crc32=checksum(stored),
            swapped=(last - 1, last) if spec.transposed else None,
            role=spec.role.name.lower(),
            applies_to=spec.applies_to or None,
            block=spec.block,
        )

    def _for_the_programs(self, tensors: set[str]) -> Iterator[Line]:
        layout = layout_of(self.case.operator)
        for name, groups in (
            (("ep", layout.ep), ("tp", layout.tp)) if layout.ep else [("world", [range(layout.size)])]
        ):
            yield Line.of(
                "group", name=name, ranks=next(tuple(group) for group in groups if self.rank in group)
            )
        if self.form.golden:
            yield Line.of("golden", **self.form.golden, **self.form.counts)
        if self.form.arguments:
            yield Line.of("call", symbol=self.form.symbol or self.case.operator.name)
        for type_, value in self.form.arguments:
            absent = type_ == "null" or (type_ in ("tensor", "stored", "dense") and value not in tensors)
            yield Line.of("argument", type="null") if absent else Line.of("argument", type=type_, value=value)
