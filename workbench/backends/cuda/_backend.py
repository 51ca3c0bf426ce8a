"""The CUDA backend. It runs a node at a time, and keeps its weights on the device."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
import triton
from torch import Tensor

from workbench._errors import WorkbenchError
from workbench.backends._backend import Plan
from workbench.backends._packing import Plain, Slot
from workbench.backends._partition import Part, Route, Routes
from workbench.backends._stage import FusedKernel, Memory, Runner, Stage, Values
from workbench.backends.cuda._operators import OPERATORS, TYPES, operator_for
from workbench.backends.cuda._products import IntegerProduct, Live
from workbench.graph._deciding import deciding_inputs
from workbench.graph._nodes import constant, is_op, is_used, name_of, static_shape
from workbench.graph._quantisation import NIBBLES

_ERRORS = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class Cuda:
    def __init__(self) -> None:
        if triton.knobs.runtime.interpret:
            self._device, self.description = torch.device("cpu"), "CUDA kernels, simulated in Triton's interpreter"
            return
        if not torch.cuda.is_available():
            raise WorkbenchError(
                "backend='cuda' needs an NVIDIA GPU and a CUDA build of PyTorch, and finds none. Use backend='cpu'."
            )
        self._device, name = torch.device("cuda", torch.cuda.current_device()), torch.cuda.get_device_name()
        if torch.cuda.get_device_capability() < (8, 0):
            raise WorkbenchError(f"backend='cuda' needs compute capability 8.0 or later, which the {name} lacks.")
        self.description = f"CUDA on {name}"

    def routes(self, graph: ir.Graph) -> Routes:
        return {node: _refusal(node) or Route.MAIN for node in graph}

    def break_even(self, part: Part, blocks: Mapping[str, int]) -> dict[str, float]:
        return {}

    def generate(self, part: Part, plan: Plan) -> Stage:
        return CudaStage(part, self._device)


def _refusal(node: ir.Node) -> str | None:
    if not is_op(node, *OPERATORS, "MatMulInteger"):
        return f"the CUDA backend has no {node.op_type}"
    for value in filter(None, (*node.inputs, *filter(is_used, node.outputs))):
        if (shape := static_shape(value)) is None or 0 in shape:
            return "its shapes are not static, or are empty"
        passes = value.is_graph_input() or value.is_graph_output() or is_op(node, "Cast")
        if value.dtype not in TYPES or (value.dtype in NIBBLES and passes):
            return "the CUDA backend lacks its type"
    if is_op(node, "MatMulInteger"):
        return None if IntegerProduct.of(node) else "the kernel takes matrices, and one zero point for the left one"
    return None if _rehearses(node) else f"the CUDA backend lacks this form of {node.op_type}"


def _rehearses(node: ir.Node) -> bool:
    """On tensors that have shapes and no values."""

    def stand_in(value: ir.Value) -> Tensor:
        if (recipe := constant(value)) and recipe.readable and _is_an_argument(node, value):
            return _tensor(recipe.evaluate(), value)
        return torch.empty(static_shape(value) or (), dtype=TYPES[value.dtype], device="meta")

    floats_only = is_op(node, "Conv", "Gemm", "MatMul", "MaxPool")  # on a GPU, PyTorch has these for floats alone
    try:
        results = _listed(operator_for(node)(*(stand_in(value) if value else None for value in node.inputs)))
    except _ERRORS:
        return False
    found = {value: (tuple(x.shape), x.dtype) for value, x in zip(node.outputs, results, strict=False)}
    as_inferred = all(found.get(v) == (static_shape(v), TYPES[v.dtype]) for v in node.outputs if is_used(v))
    return as_inferred and (results[0].is_floating_point() or not floats_only)


class CudaStage(Stage):
    engine = "CUDA"
    packings: list[Plain]

    def __init__(self, part: Part, device: torch.device) -> None:
        super().__init__(part)
        self._device, self._nodes, needed = device, list[tuple[ir.Node, IntegerProduct | None]](), set(part.outputs)
        self._dying: dict[ir.Node, set[ir.Value]] = {}
        for node in reversed(part.nodes):  # a DequantizeLinear that only products read is never run
            if needed.intersection(node.outputs):
                product = self._product(node)
                self._nodes.append((node, product))
                self._dying[node] = set(product.reads if product else filter(None, node.inputs)) - needed
                needed |= self._dying[node]
        self._nodes.reverse()
        self._needed = needed
        self._constants = {v: Plain(Slot.of(v)) for node in part.nodes for v in node.inputs if v and constant(v)}
        self.packings = list(self._constants.values())
        self.kernels = [FusedKernel(name_of(n), "product, tensor cores", (name_of(n),)) for n, p in self._nodes if p]

    def bind(self, memory: Memory) -> Runner:
        def on_device(value: ir.Value) -> Tensor:
            packing = self._constants[value]
            return _tensor(packing.slot.from_raw(memory.constants[packing]), value).to(self._device)

        with self._on_device():
            steps = [
                (node, product.bind({v: on_device(v) for v in product.weight}) if product else _step(node))
                for node, product in self._nodes
            ]
            constants = {value: on_device(value) for value in self._constants if value in self._needed}
        return self.timed(self._on_device()(functools.partial(self._run, steps, constants)))

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        """Triton launches on the calling thread's current device, which need not be ours."""
        try:
            with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
                yield
        except (RuntimeError, triton.TritonError) as error:
            raise WorkbenchError(f"The GPU failed at the node {self.part.name}: {error}") from error

    def _product(self, node: ir.Node) -> IntegerProduct | None:
        """Unless the integers behind its operands stayed in an earlier part."""
        product = IntegerProduct.of(node)
        return product if product and self._known.issuperset([*product.reads, *product.weight]) else None

    @functools.cached_property
    def _known(self) -> set[ir.Value | None]:
        return {value for node in self.part.nodes for value in node.inputs}

    def _run(
        self, steps: Sequence[tuple[ir.Node, Callable[[Live], Any]]], constants: Live, values: Values
    ) -> dict[str, Any]:
        live = dict(constants)
        for value in self.part.inputs:
            if np.shape(array := values[name_of(value)]) != static_shape(value):
                raise WorkbenchError(f"'{value.name}' has the shape {np.shape(array)}, not {static_shape(value)}.")
            live[value] = _tensor(array, value).to(self._device)
        with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            for node, step in steps:
                try:
                    live.update(zip(node.outputs, _listed(step(live)), strict=False))
                except (IndexError, RuntimeError) as error:
                    raise WorkbenchError(f"The node '{node.name}' cannot run on these inputs: {error}") from error
                for value in self._dying[node]:
                    del live[value]
            return {name_of(value): np.array(live[value].cpu().numpy(), order="C") for value in self.part.outputs}


def _step(node: ir.Node) -> Callable[[Live], Any]:
    """Sizes and axes stay on the host, or reading each would wait for the device."""
    operator, recipes = operator_for(node), {value: constant(value) for value in node.inputs if value}
    known = {v: _tensor(r.evaluate(), v) for v, r in recipes.items() if r and r.readable and _is_an_argument(node, v)}
    return lambda live: operator(*(known.get(value, live[value]) if value else None for value in node.inputs))


def _is_an_argument(node: ir.Node, value: ir.Value) -> bool:
    return value in deciding_inputs(node) and value is not node.inputs[0]


def _tensor(array: np.ndarray, value: ir.Value) -> Tensor:
    return torch.from_numpy(np.array(array, np.int8 if value.dtype in NIBBLES else None, order="C")).to(
        TYPES[value.dtype]
    )


def _listed(results: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [results] if isinstance(results, Tensor) else results
