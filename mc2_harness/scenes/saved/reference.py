"""The cpu scenes: the precision scene, which also saves the float32 reference."""

from pathlib import Path

from mc2_harness.engine.run_case import CaseRunner
from mc2_harness.golden.cascade import Cascade
from mc2_harness.golden.values import Inputs, Outputs, Value
from mc2_harness.golden.views import EVERYTHING, Chosen
from mc2_harness.results.record import Result
from mc2_harness.scenes.precision.ranks import check_precision
from mc2_harness.scenes.saved.folder import CaseFolder
from mc2_harness.tensors.formats import BF16, FP16, FP32, Format
from mc2_harness.tensors.specs import HostInputs
from mc2_harness.verdict.calls import is_large
from mc2_harness.verdict.rank_case import RankCase


class ReferenceRunner(CaseRunner):
    def run(self, case: RankCase, evidence: Path | None) -> Result:
        result, call = check_precision(case, self.config, evidence)
        assert call.cascade is not None
        save_reference(CaseFolder(case, self.config), call.inputs, call.cascade)
        return result


def save_reference(folder: CaseFolder, inputs: HostInputs, cascade: Outputs) -> None:
    case = folder.case
    is_plain = all(spec.format in (FP16, BF16, FP32) for spec in case.specs.values())
    # The file holds float32, so a large product need not cost twice as much in float64.
    in_float32 = is_plain and is_large(case) and case.device.name == "cpu"
    truth = case.truth(inputs, Chosen([0]) if in_float32 else EVERYTHING, with_noise=False)
    copies = [name for name, value in truth.items() if value.is_copy]
    if in_float32:
        widened = Inputs({name: Value(tensor.float(), FP32) for name, tensor in inputs.items()})
        truth = case.operator.golden(widened, Cascade(case.group, case.device, False))
    case.rank.phase("saving")
    formats = {name: reference_format(folder, value.format) for name, value in cascade.items()}
    saved = {name: Value(each.encode(truth[name].data.contiguous()), each) for name, each in formats.items()}
    folder.save_outputs("reference", saved, copies)


def reference_format(folder: CaseFolder, output: Format) -> Format:
    return FP32 if output.is_float and not folder.form.reference_in_output_dtype else output
