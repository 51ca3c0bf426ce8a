"""The CUDA backend, as the compiler sees it."""

from __future__ import annotations

import onnx_ir as ir
import torch
import triton

from workbench._errors import WorkbenchError
from workbench.backends._backend import Choose
from workbench.backends._partition import Part
from workbench.backends._stage import Stage
from workbench.backends.cuda._stage import CudaStage
from workbench.lower._lower import lower, refusals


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

    def refusals(self, graph: ir.Graph) -> dict[ir.Node, str]:
        return refusals(graph)

    def generate(self, part: Part, choose: Choose, schedules: object) -> Stage:
        for layer in part.layers:
            choose(layer, lambda _: None)
        return CudaStage(part, lower(part.nodes, part.outputs), self._device)
