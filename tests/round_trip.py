"""Someone else's model, all the way through the workbench."""

import onnx

import workbench as wb
from tests.helpers import opsets, reference
from workbench.measure._quality import checker
from workbench.runtime._examples import shapes_of


def interface(path):
    proto = onnx.load(path, load_external_data=False)
    inputs = [value for value in proto.graph.input if value.name not in {t.name for t in proto.graph.initializer}]
    return [(value.name, value.type) for value in (*inputs, *proto.graph.output)], opsets(proto)


def domains(path):
    return {node.domain for node in onnx.load(path, load_external_data=False).graph.node}


def faults(path, feeds, output, tolerance=0):
    """What went wrong on the way through load, optimize, save, compile and explore. Also the fallback nodes."""
    model = wb.load(path)
    wb.save(wb.optimize(model).model, output)
    function, found = wb.compile(model, shapes_of(feeds[0])), []
    for each in feeds:
        check = checker(model, each)
        for name, outputs in {"optimised": reference(output, each), "compiled": function.run(each)}.items():
            error, agrees = check(outputs).values()
            found += [f"the {name} results"] * (not agrees and (error is None or error > tolerance))
    found += ["the interface"] * (interface(output) != interface(path))
    found += ["the operators"] * (not domains(output) <= domains(path))
    explorer = wb.explore(model, shapes=shapes_of(feeds[0]))
    try:
        explorer.model  # noqa: B018
        found += ["the explorer"] * bool(explorer._failure)
    finally:
        explorer.close()
    return found, len(function.fallback_nodes)
