"""A Program on a GPU, a group at a time. Its constants stay on the device."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from workbench._errors import WorkbenchError
from workbench.backends._lowered import LoweredStage
from workbench.backends._packing import as_elements
from workbench.backends._partition import Part
from workbench.backends._stage import FusedKernel, Memory, Runner, Sizes, Values
from workbench.backends.cuda import _groups
from workbench.lower._places import Buffer, Lookup, Place, Slot
from workbench.lower._program import Contraction, Group, Program
from workbench.lower._text import kind_of


class CudaStage(LoweredStage):
    engine = "CUDA"

    def __init__(self, part: Part, program: Program, device: torch.device) -> None:
        self._device, self._last = device, {place: group for group in program.groups for place in group.places}
        super().__init__(part, program, (as_elements(place) for place in self._last if isinstance(place, Slot)))
        self.kernels = [
            FusedKernel(x.name, "product, tensor cores" if _groups.is_on_tensor_cores(x) else kind_of(x), x.nodes)
            for x in program.groups
        ]

    def bind(self, memory: Memory) -> Runner:
        @functools.cache
        def shared(place: Slot | Lookup) -> Tensor:
            return self._bytes(
                memory.constants[as_elements(place)] if isinstance(place, Slot) else np.frombuffer(place.raw, np.uint8)
            )

        def constant(group: Group, operand: int, place: Slot | Lookup) -> Tensor:
            if group.operands[operand].dtype != place.dtype:
                return _groups.in_float32(shared(place), place.dtype)
            weight = group.anchor.weight if isinstance(group.anchor, Contraction) else None
            if weight and weight.constant and operand == weight.numbers and _groups.is_on_tensor_cores(group):
                return _groups.ready_weight(group, shared.__wrapped__(place))
            return shared(place)

        self.checked_constants(memory.constants)
        with self._on_device():
            constants = [
                {
                    at: constant(group, at, place)
                    for at, place in enumerate(group.places)
                    if not isinstance(place, Buffer)
                }
                for group in self.program.groups
            ]
        return self.timed(self._on_device()(functools.partial(self._run, constants)))

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        """Triton launches on the calling thread's current device, which need not be ours."""
        try:
            with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
                yield
        except (RuntimeError, triton.TritonError) as error:
            raise WorkbenchError(f"The GPU failed at the node {self.part.name}: {error}") from error

    def _run(self, constants: Sequence[dict[int, Tensor]], values: Values) -> dict[str, Any]:
        arrays = self.arrays(values, shapes := self.shapes_at({}), {})
        live: dict[Place, Tensor] = {buffer: self._bytes(arrays[buffer.name]) for buffer in self.program.inputs}
        with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            for group, own in zip(self.program.groups, constants, strict=True):
                buffers = dict.fromkeys(place for place in group.places if isinstance(place, Buffer))
                for buffer in buffers.keys() - live.keys():
                    live[buffer] = torch.empty(buffer.nbytes, dtype=torch.uint8, device=self._device)
                _groups.run(group, [own[at] if at in own else live[place] for at, place in enumerate(group.places)])
                for buffer in (buffer for buffer in buffers if self._last[buffer] is group):
                    memory = live.pop(buffer)
                    if buffer.outside and buffer not in self.program.inputs:
                        arrays[buffer.name].ravel("K").view(np.uint8)[:] = memory.cpu().numpy()
        return self.results(arrays, shapes, Sizes())

    def _bytes(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array.ravel("K").view(np.uint8), device=self._device)
