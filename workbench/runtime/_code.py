"""All of a compiled function that does not depend on weights. It never changes, so instances share it."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable

from workbench._errors import WorkbenchError, check_choice, check_count, missing_extra
from workbench._progress import progress
from workbench.backends._backend import Backend
from workbench.backends._fallback import Fallback
from workbench.backends._interpreter import Interpreter
from workbench.backends._packing import Plain, Slot
from workbench.backends._partition import partition
from workbench.constants._tensors import is_readable, recipe_of
from workbench.graph._dim_order import declared_order
from workbench.graph._layers import Layer
from workbench.graph._nodes import name_of, required
from workbench.graph._permutations import LAYOUTS
from workbench.runtime._bundle import Bundle
from workbench.runtime._feeds import Input
from workbench.runtime._plan import Expected, make_plan
from workbench.runtime._weightless import Weightless

BACKENDS = ("cpu", "cuda", "interpreter")
MOST_THREADS = 256


class Settings:
    """A caller's options, checked, and the backend that they choose."""

    def __init__(
        self, backend: str, threads: int, isa: str | None, layout: str | None, sparse: bool | None = None
    ) -> None:
        check_choice("backend", backend, BACKENDS)
        if layout is not None:
            check_choice("layout", layout, LAYOUTS)
        if sparse is not None and not isinstance(sparse, bool):
            raise WorkbenchError(f"sparse must be None, True or False, not {sparse!r}.")
        self.backend, self.isa, self.sparse = backend, isa if backend == "cpu" else None, sparse
        self.layout, self.threads = layout, check_count("threads", threads, MOST_THREADS)
        self.engine: Backend = Interpreter()
        if backend == "cpu":
            from workbench.backends.cpu._backend import Cpu  # loads LLVM

            self.engine = Cpu(self.threads, isa, layout)
        elif backend == "cuda":
            if sys.platform != "linux":
                raise WorkbenchError("backend='cuda' needs Triton, which is made for Linux alone. Use backend='cpu'.")
            if not all(map(importlib.util.find_spec, ("torch", "triton"))):
                raise missing_extra("an NVIDIA GPU, PyTorch and Triton", "cuda")
            from workbench.backends.cuda._backend import Cuda

            self.engine = Cuda()


class Code:
    """Making one is cheap, and tells what memory it needs. `link` then gets the machine code."""

    def __init__(self, source: Weightless, settings: Settings, expect: Callable[[Layer], Expected]) -> None:
        self.source, self.settings = source, settings
        graph, engine = source.model.graph, settings.engine
        parts, self.fallbacks = partition(graph, engine.routes(graph))
        self.plan = make_plan(parts, engine, expect, settings.sparse)
        self.stages = [
            engine.generate(part, self.plan) if part.native else Fallback(part, source.model, settings.threads)
            for part in parts
        ]
        self.inputs = {name_of(value): Input.of(value) for value in graph.inputs}
        self.outputs = [name_of(value) for value in graph.outputs]
        self.output_orders = {name_of(value): order for value in graph.outputs if (order := declared_order(value))}
        self.weight_of = {
            layer.name: name_of(required(layer.node, 1)) for part in parts if part.native for layer in part.layers
        }

        # The defaults of optional inputs, and the outputs that are constants.
        given = {v: v.const_value for v in (*graph.inputs, *graph.outputs) if v.const_value is not None}
        self.given = [Plain(Slot.of(value)) for value, tensor in given.items() if not is_readable(tensor)]
        self.built_in = {name_of(v): recipe_of(tensor).evaluate() for v, tensor in given.items() if is_readable(tensor)}
        self.bundle = Bundle(graph, self.stages, self.given)

    def link(self) -> None:
        for stage in progress("Generating code", self.stages, unit=" parts", disable=len(self.stages) < 4):
            stage.link()
