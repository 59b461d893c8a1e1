"""Lets torchair convert a graph for real, logs the result, and then runs the FX graph eagerly."""

import inspect
from importlib import import_module

from standin_cann.process import log_call

PLUMBING = {"Data", "Const", "NetOutput"}


def run_without_engine(converter):
    def log_conversion(self, *_, aot_gm=None, **__):
        operators = [_described(operator) for operator in self.graph.op if operator.type not in PLUMBING]
        log_call("GeGraph", {"dynamic": bool(self.is_dynamic), "operators": operators})
        self.eager = aot_gm or inspect.currentframe().f_back.f_locals["gm"]  # older releases pass none

    # There is no registry of graph operators to ask, so each one counts as installed.
    import_module("torchair.core")._torchair.check_cann_compat = lambda *_: ""
    converter.initialize_graph_engine = lambda *_, **__: None
    converter.GeConcreteGraph.optimize_graph_without_runtime = log_conversion
    converter.GeConcreteGraph.__call__ = _run_eagerly


def _run_eagerly(graph, *inputs):
    """The engine gives a tensor for every traced one, also where the eager binding leaves an output out."""
    outputs = graph.eager(*inputs)
    [traced] = next(node.args for node in graph.eager.graph.nodes if node.op == "output")
    some = next(output for output in outputs if hasattr(output, "new_empty"))
    return [
        some.new_empty(0) if output is None and node is not None else output
        for output, node in zip(outputs, traced, strict=True)
    ]


def _described(operator):
    attributes = {name: _value(value) for name, value in operator.attr.items() if not name.startswith("_")}
    return {"type": operator.type, **attributes}


def _value(attribute):
    kind = attribute.WhichOneof("value")
    if kind == "list":
        return list(attribute.list.i)
    if kind == "s":
        return attribute.s.decode()
    return getattr(attribute, kind) if kind in ("i", "f", "b") else kind
