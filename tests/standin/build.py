"""Fetches the torch_npu wheel and builds the libraries that it links to, once per checkout."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / ".cache" / "standin"
VERSION = os.environ.get("MC2_TEST_TORCH_NPU_VERSION", "2.13.0")
TOOLS = ("cc", "nm")

# libascendcl.so holds every function. These are empty, and find them through their link to it.
ALIASES = """
    opapi nnopbase hccl acl_op_compiler acl_tdt_channel ge_runner graph fmk_parser ascend_protobuf
    msprofiler ascend_hal
"""

# Functions that have nothing to do on host memory. Any other without a body fails, and names itself.
HARMLESS = """
    aclInit aclFinalize aclAppLog aclSetCompileopt aclGetDeviceCapability
    aclprofInit aclprofFinalize aclprofSetConfig aclprofStart aclprofStop
    aclrtSetCurrentContext aclrtResetDevice aclrtSetDeviceSatMode aclrtSetOpExecuteTimeOut
    aclrtSetOpWaitTimeout aclrtSetStreamOverflowSwitch aclrtSetStreamFailureMode aclrtDestroyStreamForce
    aclrtSynchronizeDevice aclrtSynchronizeDeviceWithTimeout aclrtSynchronizeStream
    aclrtSynchronizeStreamWithTimeout aclrtSynchronizeEvent aclrtStreamWaitEvent aclrtResetEvent
    aclrtDestroyEvent aclmdlFinalizeDump aclDestroyAclOpExecutor MsprofRegisterCallback
    aclDestroyDataBuffer aclSetTensorDescName aclSetTensorPlaceMent aclopCreateAttr aclopDestroyAttr
    HcclSetConfig HcclCommDestroy HcclGroupStart HcclGroupEnd
"""
IN_PYTHON = """
    HcclGetRootInfo HcclCommInitRootInfo HcclCommInitRootInfoConfig HcclGetCommName HcclBarrier HcclAllReduce
    HcclAllGather HcclReduceScatter HcclAlltoAll HcclAlltoAllV HcclBroadcast HcclSend HcclRecv
    HcclBatchSendRecv aclnnNpuFormatCastCalculateSizeAndFormat aclopCompileAndExecute aclopCompileAndExecuteV2
"""
# Declared by CANN, but never called by torch_npu.
UNBOUND_SYMBOLS = {
    "aclnnGroupedMatMulAllReduce",
    "aclnnAlltoAllAllGatherBatchMatMul",
    "aclnnBatchMatMulReduceScatterAlltoAll",
    *(
        f"aclnn{place}{kind}MatmulAllReduceAddRmsNorm"
        for place in ("", "Inplace")
        for kind in ("", "Quant", "WeightQuant")
    ),
}
# What the wheel links to in CANN: its C functions, its graph engine (C++) and its bounds-checked libc.
LINKED = re.compile(r" U ((?:acl|rt[A-Z]|Msprof|Hccl|_ZN?K?(?:2ge|4gert))\w+|\w+_s)$", re.MULTILINE)


def wheel():
    """The folder that holds the unpacked wheel."""
    return _once(f"torch_npu-{VERSION}-{sys.implementation.cache_tag}", _fetch)


def cann_home(release):
    """A folder like an installed CANN. Its lib64/ holds the stand-in libraries."""
    libraries = _libraries()

    def install(folder):
        for part in ("opp", "runtime", "compiler"):  # torch_npu checks that they exist
            (folder / part).mkdir()
        (folder / "compiler" / "version.info").write_text(f"Version={release}\n")
        (folder / "lib64").symlink_to(Path("..", libraries.name))

    return _once(f"cann-{release}-{libraries.name}", install)


def _libraries():
    package = wheel() / "torch_npu"
    sources = [Path(__file__), *sorted((HERE / "native").iterdir())]
    recipe = b"".join(source.read_bytes() for source in sources) + f"{package} {sys.prefix}".encode()
    name = f"lib-{hashlib.sha256(recipe).hexdigest()[:12]}"
    return _once(name, lambda folder: _compile(package, folder))


def _once(name, make):
    finished, unfinished = CACHE / name, CACHE / "unfinished"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not finished.exists():
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()
            make(unfinished)
            unfinished.rename(finished)
    return finished


def _fetch(folder):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", folder, f"torch_npu=={VERSION}"], check=True)


def _compile(package, folder):
    sources = sorted((HERE / "native").glob("*.c"))
    generated = folder / "generated.c"
    generated.write_text(_generated_source(package, "".join(source.read_text() for source in sources)))
    libpython = Path(*sysconfig.get_config_vars("LIBDIR", "INSTSONAME"))
    paths = [f'-DLIBPYTHON="{libpython}"', f'-DSITE_PACKAGES="{sysconfig.get_path("purelib")}"']
    cc = ["cc", "-shared", "-fPIC", f"-I{HERE / 'native'}", f"-L{folder}", "-Wl,--no-as-needed"]
    everything = [*paths, *sources, generated, "-ldl", "-lpthread"]
    subprocess.run([*cc, *everything, "-o", folder / "libascendcl.so"], check=True)
    empty = ["-x", "c", os.devnull, "-lascendcl", "-Wl,-rpath,$ORIGIN"]
    for alias in ALIASES.split():
        subprocess.run([*cc, *empty, "-o", folder / f"lib{alias}.so"], check=True)


def _generated_source(package, hand_written):
    listing = subprocess.check_output(["nm", "-D", "-u", *package.rglob("*.so")], text=True)
    linked = set(LINKED.findall(listing)) - set(re.findall(r"^\w.*?(\w+)\(", hand_written, re.MULTILINE))
    # Every aclnn symbol exists, or torch_npu would quietly take another path around the missing one.
    strings = (package / "lib" / "libtorch_npu.so").read_bytes()
    aclnn = {
        name.decode() for name in re.findall(rb"(aclnn\w+)GetWorkspaceSize\0", strings)
    } | UNBOUND_SYMBOLS
    harmless = set(HARMLESS.split()) | {name for name in linked if name.startswith(("_Z", "aclopSetAttr"))}
    in_python = set(IN_PYTHON.split()) | aclnn | {f"{name}GetWorkspaceSize" for name in aclnn}
    kinds = {"HARMLESS": harmless, "IN_PYTHON": in_python, "MISSING": linked - harmless - in_python}
    lines = [f"{kind}({name})" for kind, names in kinds.items() for name in sorted(names)]
    return "\n".join(['#include "standin.h"', *lines, ""])
