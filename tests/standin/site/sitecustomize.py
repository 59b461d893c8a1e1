"""Acts as torch_npu and torchair are imported."""

import sys
from importlib import import_module
from importlib.machinery import PathFinder


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name == "torch_npu._C":
            import_module("ml_dtypes")  # it takes seconds, which each forked worker would pay again
        if not name.endswith("torchair._ge_concrete_graph.fx2ge_converter"):
            return None
        # There is no graph engine to run what the converter builds.
        spec = PathFinder.find_spec(name, path, target)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            from standin_cann.graph import run_without_engine

            execute(module)
            run_without_engine(module)

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, _Finder)
