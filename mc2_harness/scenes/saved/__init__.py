"""Scenes that write a case's tensors to bin_path, or judge those that are there."""

from mc2_harness.engine.scene import Scene

_SAVE = f"{__name__}.save:SaveRunner"

SCENES = [
    Scene("cpu", f"{__name__}.reference:ReferenceRunner", on_cpu=True),
    Scene("aclnn_golden", _SAVE, purpose="inputs", settings=()),
    Scene("aclnn", f"{__name__}.aclnn:AclnnRunner", settings=("standard",), reads_files=True),
    Scene("compare", f"{__name__}.compare:CompareRunner", settings=("standard",), reads_files=True),
    Scene("mc2_save_npu", _SAVE, purpose="inputs", settings=("kernels",)),
    Scene("mc2_save_graph", _SAVE, purpose="inputs", settings=("kernels",), graph=True),
]
