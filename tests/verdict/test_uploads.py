import pytest
import torch

from mc2_harness.devices.cpu import Cpu
from mc2_harness.tensors.formats import E8M0, FORMATS
from mc2_harness.tensors.random_inputs import Seeds, random_inputs
from mc2_harness.tensors.specs import Role, TensorSpec
from mc2_harness.verdict.uploads import Upload, as_bytes


def forgotten(number_format, transposed):
    """An upload without its host copy, that copy, and a list of the times that it was drawn again."""
    shape = (6, 4) if number_format is E8M0 else (7, 5)
    specs = {"x": TensorSpec("x", Role.DATA, shape, number_format, (1, 7), transposed=transposed)}
    host, draws = random_inputs(specs, Seeds(0, 0, 0)), []
    upload = Upload(specs, host, Cpu())
    upload.forget_host(lambda: draws.append(1) or host)
    return upload, host["x"], draws


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_intact_inputs_are_read_back_into_memory_of_their_own(name, transposed):
    upload, values, draws = forgotten(FORMATS[name], transposed)
    read = upload.host["x"]
    assert torch.equal(read, values) and read.dtype == values.dtype
    assert not upload.holds(read) and not draws and not list(upload.damage())


def test_an_input_with_one_changed_bit_is_named_and_drawn_again():
    upload, values, draws = forgotten(FORMATS["bf16"], False)
    as_bytes(upload.tensors["x"])[13] ^= 1
    assert list(upload.damage()) == ["its input x"]
    assert torch.equal(upload.host["x"], values) and draws == [1]
