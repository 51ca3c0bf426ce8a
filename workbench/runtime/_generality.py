"""Which sizes stay symbolic: all that were not given, or as many as the kernels allow."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

import onnx_ir as ir

from workbench.graph._layers import Layer
from workbench.graph._model import Model
from workbench.graph._nodes import is_op, name_of
from workbench.graph._sizes import UnknownSizeError, is_symbolic
from workbench.graph._sizing import shape_of
from workbench.lower._operands import UnsupportedError
from workbench.passes._driver import Pass
from workbench.runtime._code import Code, Settings
from workbench.runtime._feeds import Shapes, given_shapes, needs_shape, settle_shapes
from workbench.runtime._plan import Expected
from workbench.runtime._report import timed
from workbench.runtime._weightless import Weightless, specialize
from workbench.runtime._weights import Weights

Expect = Callable[[Weightless, Weights], Callable[[Layer], Expected]]
_NEEDS_NUMBERS = (UnknownSizeError, UnsupportedError, OverflowError)
_WINDOW_OPS = ("AveragePool", "Conv", "ConvInteger", "ConvTranspose", "MaxPool", "QLinearConv", "Resize")


def most_general(
    model: Model,
    shapes: Shapes | None,
    settings: Settings,
    passes: Sequence[Pass],
    expect: Expect,
    seconds: dict[str, float] | None = None,
) -> tuple[Code, Weights]:
    """A batch can be fixed at 1, if that gives more nodes a kernel. Any other size has to be given."""
    graph, seconds = model._ir.graph, {} if seconds is None else seconds

    def code_for(shapes: Shapes | None) -> tuple[Code, Weights]:
        with timed(seconds, "passes"):
            source, weights = specialize(model, shapes, passes)
        with timed(seconds, "plan"):
            return Code(source, settings, expect(source, weights)), weights

    given = given_shapes(graph, shapes)
    open_axes = [(name, at) for name, shape in given.items() for at, n in enumerate(shape) if not isinstance(n, int)]
    if not _takes_symbols(settings, passes) or not open_axes:
        return code_for(settle_shapes(graph, shapes))
    of_one = {
        name: [n if isinstance(n, int) else None if at else 1 for at, n in enumerate(x)] for name, x in given.items()
    }
    if not any(axis for _, axis in open_axes):
        with contextlib.suppress(*_NEEDS_NUMBERS):
            if not (found := code_for(shapes))[0].fallbacks:
                return found
        return code_for(of_one)

    for attempt in (shapes, of_one)[: 1 + any(axis == 0 for _, axis in open_axes)]:
        try:
            _check_windows((found := code_for(attempt))[0])
            return found
        except _NEEDS_NUMBERS as error:
            why = str(error) or "its sizes are too intricate"
    name = next(name for name, axis in open_axes if axis)
    raise needs_shape(next(value for value in graph.inputs if value.name == name), f", and {why}")


def opened(code: Code) -> Code | None:
    """The same, with all the model's symbolic sizes left so. None if a node would lose its kernel by that."""
    if code.source.generic and _takes_symbols(code.settings, code.source.generic.passes):
        with contextlib.suppress(*_NEEDS_NUMBERS):
            if all(value.shape is not None for value in code.source.generic.model.graph.inputs):
                general = Code(code.source.resized({}), code.settings, lambda layer: code.plan.get(layer.name))
                return general if general.fallbacks.keys() <= code.fallbacks.keys() else None
    return None


def _takes_symbols(settings: Settings, passes: Sequence[Pass]) -> bool:
    """A user's pass is promised static shapes."""
    return settings.backend == "cpu" and not any(each.own for each in passes)


def _check_windows(code: Code) -> None:
    """To leave a network's convolutions to ONNX Runtime would not be compiling it."""
    for node in code.source.model.graph:
        if name_of(node) in code.fallbacks and is_op(node, *_WINDOW_OPS) and _has_symbolic_sides(node.inputs[0]):
            raise UnknownSizeError(f"the kernel for '{node.name}' needs fixed sizes")


def _has_symbolic_sides(value: ir.Value | None) -> bool:
    return is_symbolic(*(shape_of(value) or ())[1:])
