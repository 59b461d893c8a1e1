"""Patches torchair's converter as it is imported: there is no graph engine to run what it builds."""

import sys
from importlib.machinery import PathFinder


class _ConverterFinder:
    @staticmethod
    def find_spec(name, path, target=None):
        if not name.endswith("torchair._ge_concrete_graph.fx2ge_converter"):
            return None
        spec = PathFinder.find_spec(name, path, target)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            from standin_cann.graph import run_without_engine

            execute(module)
            run_without_engine(module)

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, _ConverterFinder)
