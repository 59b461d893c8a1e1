"""Where each device finds a kernel. Families of operators add theirs to this table."""

from typing import NamedTuple


class KernelModules(NamedTuple):
    """The modules that hold a kernel. A device imports its module when the kernel is first needed."""

    cpu_module: str
    npu_module: str


ENTRIES: dict[str, KernelModules] = {}
TORCH_NPU = "torch_npu"


def declare_entries(*names: str, cpu_module: str, npu_module: str = TORCH_NPU) -> None:
    for name in names:
        if name in ENTRIES:
            raise ValueError(f"the kernel {name} is declared twice")
        ENTRIES[name] = KernelModules(cpu_module, npu_module)


def npu_module_of(name: str) -> str:
    return ENTRIES[name].npu_module if name in ENTRIES else TORCH_NPU


# The unfused kernels, which the cascade and the graph scenes need.
declare_entries(
    "npu_quant_matmul",
    "npu_weight_quant_batchmatmul",
    "npu_trans_quant_param",
    "npu_format_cast",
    cpu_module="mc2_harness.devices.cpu_kernels.unfused",
)
declare_entries("npu_grouped_matmul", cpu_module="mc2_harness.devices.cpu_kernels.grouped")
