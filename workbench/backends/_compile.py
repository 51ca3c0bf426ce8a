"""`compile`: the passes, and then three steps. Plan from the weights, generate code without them, collect them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from workbench._errors import WorkbenchError, check_choice, check_count
from workbench._progress import progress
from workbench.backends._backend import Backend, Plan
from workbench.backends._fallback import Fallback
from workbench.backends._interpreter import Interpreter
from workbench.backends._partition import Part, partition
from workbench.constants._tensors import recipe_of
from workbench.graph._layers import Layer
from workbench.graph._model import Model, check_model
from workbench.graph._nodes import name_of
from workbench.graph._shapes import infer_shapes, with_input_shapes
from workbench.passes._driver import run_passes
from workbench.passes._pipeline import COMPILE_PASSES
from workbench.runtime._feeds import Input, Shapes, settle_shapes
from workbench.runtime._function import Choice, CompileReport, Function

MOST_THREADS = 256


def compile(
    model: Model,
    shapes: Shapes | None = None,
    *,
    backend: str = "cpu",
    threads: int = 1,
    sparse: bool | None = None,
    isa: str | None = None,
) -> Function:
    """Compile `model` for inputs of fixed `shapes`. A symbolic batch that is not given is 1.

    backend: "cpu" for generated code, or "interpreter" for NumPy and scipy.sparse.
    sparse:  None chooses for each layer by its zeros; True and False force the choice.
    isa:     the widest instructions that "cpu" may use: "avx512", "avx2" or "baseline".
    """
    check_model(model)
    threads = check_count("threads", threads, MOST_THREADS)
    if sparse is not None and not isinstance(sparse, bool):
        raise WorkbenchError(f"sparse must be None, True or False, not {sparse!r}.")
    engine = _backend(backend, threads, isa)
    seconds: dict[str, float] = {}

    with _timed(seconds, "passes"):
        specialized = _specialize(model, shapes)
        parts, fallbacks = partition(specialized.graph, engine.refusal)
    with _timed(seconds, "plan"):
        plan = _plan(parts, engine, sparse)
    with _timed(seconds, "generate"):
        function = _generate(specialized, parts, plan, engine, threads)
    with _timed(seconds, "collect"):
        function._collect()
    function.report = CompileReport(engine.description, threads, plan, fallbacks, seconds)
    return function


def _backend(name: str, threads: int, isa: str | None) -> Backend:
    check_choice("backend", name, ("cpu", "interpreter"))
    if name == "interpreter":
        return Interpreter()
    from workbench.backends.cpu._backend import Cpu  # loads LLVM

    return Cpu(threads, isa)


def _specialize(model: Model, shapes: Shapes | None) -> ir.Model:
    copy = with_input_shapes(model, settle_shapes(model._ir.graph, shapes))._ir
    if copy.functions:
        with contextlib.suppress(ValueError, ir.passes.PassError):  # the calls that stay go to ONNX Runtime
            copy = InlinePass()(copy.clone()).model
    run_passes(copy, COMPILE_PASSES)
    infer_shapes(copy)  # the passes give the outputs back their symbolic shapes
    return copy


def _plan(parts: Sequence[Part], engine: Backend, sparse: bool | None) -> Plan:
    plan: dict[str, Choice] = {}
    for part in parts:
        if part.native:
            thresholds = engine.break_even(part)
            plan |= {layer.name: _choose(layer, thresholds.get(layer.name), sparse) for layer in part.layers}
    return plan


def _choose(layer: Layer, threshold: float | None, sparse: bool | None) -> Choice:
    weight = layer.weight.evaluate()
    zeros = int(np.count_nonzero(weight == 0)) / weight.size
    if threshold is None:
        return Choice(False, zeros, f"there is no sparse kernel for this {layer.kind} layer")
    if sparse is not None:
        return Choice(sparse, zeros, f"sparse={sparse} was asked for")
    return Choice(zeros >= threshold, zeros, f"the sparse kernel wins from {threshold:.0%} zeros")


def _generate(model: ir.Model, parts: Sequence[Part], plan: Plan, engine: Backend, threads: int) -> Function:
    graph = model.graph
    stages = [
        engine.generate(part, plan) if part.native else Fallback(part, model, threads)
        for part in progress("Generating code", parts, unit=" parts", disable=len(parts) < 4)
    ]
    given = {
        name_of(value): recipe_of(value.const_value, value.name)
        for value in (*graph.inputs, *graph.outputs)
        if value.const_value is not None
    }
    return Function([Input.of(value) for value in graph.inputs], [name_of(v) for v in graph.outputs], stages, given)


@contextlib.contextmanager
def _timed(seconds: dict[str, float], step: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[step] = time.perf_counter() - start
