import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from mc2_harness.devices.cpu_kernels import tiling
from mc2_harness.devices.groups import process_group
from tests.devices.examples import RANKS
from tests.devices.matmul_examples import quantised, scale_keywords
from tests.devices.ranks import RUNS
from tests.shipped_kernels import kernels
from tests.standin.build import wheel


@pytest.fixture(scope="module")
def problems(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("kernels")
    command = [sys.executable, "-m", "tests.devices.ranks", folder]
    launch = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=300)
    assert launch.returncode == 0, launch.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in RANKS]


@pytest.mark.parametrize(("name", "way"), RUNS)
@pytest.mark.slow
def test_a_kernel_gives_the_local_answer_on_every_rank(problems, name, way):
    for rank in RANKS:
        assert not problems[rank][f"{name} {way}"], f"rank {rank}: " + problems[rank][f"{name} {way}"]


def test_int8_sums_are_exact_beyond_fp32():
    x1 = torch.full((1, 4099), 127, dtype=torch.int8)
    bias = torch.tensor([5 - 4099 * 127 * 127], dtype=torch.int32)
    y = kernels()["npu_quant_matmul"](x1, x1.t(), torch.ones(1), bias=bias, output_dtype=torch.float32)
    assert y.tolist() == [[5]]


def test_a_dequantised_weight_is_rounded_before_the_product():
    x, weight = torch.tensor([[1.0, -1.0]]).bfloat16(), torch.tensor([[87], [86]], dtype=torch.int8)
    # 261 and 258 become 260 and 258.
    assert kernels()["npu_weight_quant_batchmatmul"](x, weight, torch.tensor([3.0]).bfloat16()).item() == 2


@pytest.mark.parametrize(("mode", "factors"), [("block", (1, 2)), ("mx", (1, 2)), ("mx", (1,))])
def test_each_batch_has_its_own_block_scales_or_shares_the_first(mode, factors):
    own = quantised(0, "fp8_e4m3fn", mode)
    keywords = {**scale_keywords(own, "pertoken_scale", "scale"), "bias": None, "output_dtype": torch.float32}
    single = kernels()["npu_quant_matmul"](own.x1, own.x2, **keywords)
    scales = [own.scales[0] * f if mode == "block" else own.scales[0] + (f - 1) for f in factors]
    keywords["pertoken_scale"] = torch.stack(scales).squeeze(0)
    twice = torch.stack([own.x1.view(torch.uint8)] * 2).view(own.x1.dtype)  # torch 2.1 stacks no fp8
    batched = kernels()["npu_quant_matmul"](twice, own.x2, **keywords)
    torch.testing.assert_close(batched, torch.stack([single, single * factors[-1]]), rtol=0, atol=1e-3)


def test_a_tile_starts_before_the_one_before_it_is_awaited():
    events = []

    def start(tile):
        events.append(f"start {tile}")
        return SimpleNamespace(wait=lambda: events.append(f"wait {tile}"))

    tiling.overlap("abc", start, lambda tile, _: None)
    assert events == ["start a", "start b", "wait a", "start c", "wait b", "wait c"]


def test_only_large_products_are_tiled():
    assert tiling.tile_count(256, 1024, 512) == 1
    assert tiling.tile_count(2048, 4096, 4096) == 8
    assert tiling.tile_count(1 << 16, 1, 4096) == 64


@pytest.mark.slow
def test_the_schemas_are_those_of_torch_npu():
    listing = next(wheel().glob("**/npu_native_functions_by_codegen.yaml")).read_text()
    real = {
        line.split("func: ")[1].split("(")[0]: line.split("func: ")[1]
        for line in listing.splitlines()
        if "func: " in line
    }
    taken_in_part = {"npu_format_cast", "npu_grouped_matmul", "npu_trans_quant_param"}
    shared = (real.keys() & kernels().keys()) - taken_in_part
    assert len(shared) == 18
    for name in shared:
        schema = "mc2_cpu::" + real[name].replace("Tensor self", "Tensor input")
        assert kernels()[name]._schema == torch._C.parse_schema(schema)


def test_an_unknown_communicator_is_named():
    with pytest.raises(LookupError, match="no communicator is called 'nobody'"):
        process_group("nobody")
