"""The ways to run a model that a benchmark compares."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from workbench._errors import WorkbenchError, missing_extra
from workbench.graph._model import Model
from workbench.graph._nodes import name_of
from workbench.graph._permutations import CHANNELS_FIRST, CHANNELS_LAST, LAYOUTS
from workbench.graph._session import as_file, open_session
from workbench.graph._shapes import with_input_shapes
from workbench.graph._sticks import is_stick_op
from workbench.runtime._compile import compile
from workbench.runtime._feeds import Feeds, Shapes

OURS, PEER = "workbench", "onnxruntime"
INT8 = {"onnxruntime-int8": PEER, "openvino-int8": "openvino"}  # and whose they are
PEERS = (*INT8.values(), *INT8)
ENGINES = {
    "numpy": "dense NumPy",
    "scipy": "scipy.sparse",
    PEER: "ONNX Runtime",
    "openvino": "OpenVINO",
    "onnxruntime-int8": "ONNX Runtime int8",
    "openvino-int8": "OpenVINO int8",
    OURS: "our kernels",
    CHANNELS_FIRST: "ours, channels first",
    CHANNELS_LAST: "ours, channels last",
}


class Engine(Protocol):
    def run(self, feeds: Feeds) -> dict[str, Any]: ...


def has_openvino() -> bool:
    return importlib.util.find_spec("openvino") is not None


def open_engine(name: str, model: Model, shapes: Shapes, threads: int, isa: str | None, **passes: Any) -> Engine:
    """`passes` are arguments for `compile`. The peers have their own."""
    # Our code is specialised to the shapes, so the peers are told them too.
    if name == PEER:
        return open_session(with_input_shapes(model, shapes), threads=threads, optimized=True)
    if name == "openvino":
        return OpenVino(model, shapes, threads)
    if name in (OURS, *LAYOUTS):
        return compile(model, shapes, threads=threads, isa=isa, layout=None if name == OURS else name, **passes)
    return compile(model, shapes, threads=threads, backend="interpreter", sparse=name == "scipy", **passes)


def open_reference(model: Model, feeds: Feeds) -> Engine:
    """ONNX Runtime without its optimisations, or the interpreter for sticks, which only that can run."""
    if any(map(is_stick_op, model._ir.graph)):
        return compile(model, {name: np.shape(array) for name, array in feeds.items()}, backend="interpreter")
    return open_session(model, optimized=False)


class OpenVino:
    def __init__(self, model: Model, shapes: Shapes, threads: int, int8: tuple[bytes, bytes] | None = None) -> None:
        """`int8` is the graph and the weights that NNCF made of the model, to run in its place."""
        if not has_openvino():
            raise missing_extra("OpenVINO", "openvino")
        openvino = _import_openvino()
        config = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
        self._outputs = [name_of(value) for value in model._ir.graph.outputs]
        try:
            core = openvino.Core()
            if int8:
                (graph := core.read_model(*int8)).reshape({name: list(shape) for name, shape in shapes.items()})
                compiled = core.compile_model(graph, "CPU", config)
            else:  # left alone, it computes in bfloat16 where the processor can, which is another workload
                with as_file(with_input_shapes(model, shapes)) as path:
                    compiled = core.compile_model(str(path), "CPU", config | {"INFERENCE_PRECISION_HINT": "f32"})
            self._request = compiled.create_infer_request()
        except Exception as error:  # its front end's exceptions share no base class
            raise WorkbenchError(f"OpenVINO cannot load the graph: {' '.join(str(error).split())[-300:]}") from error

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        try:
            results = self._request.infer(dict(feeds), share_inputs=True)
        except RuntimeError as error:
            raise WorkbenchError(f"OpenVINO failed: {error}") from error
        return {name: results[index] for index, name in enumerate(self._outputs)}


def _import_openvino() -> Any:
    """Without its model converter, which reports each import over the network and is not needed to read ONNX."""
    converter = "openvino.tools.ovc"
    blocked = converter not in sys.modules
    if blocked:
        sys.modules[converter] = None  # type: ignore[assignment]
    try:
        import openvino
    finally:
        if blocked:
            del sys.modules[converter]
    return openvino
