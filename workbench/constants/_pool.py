"""The pool owns a model's constants while passes run, and decides when each is computed.

It keeps every constant that a pass has made, read or not, until garbage is collected. Equal ones are not merged:
that would take reading them.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from workbench.constants._file import ScratchFile
from workbench.constants._recipe import Recipe
from workbench.constants._storage import FileRange, InMemory, Storage
from workbench.constants._stream import materialize
from workbench.constants._tensors import RecipeTensor, labelled_as, recipe_of

PIPELINES = ("eager", "deferred", "lazy")
_MOST_KEPT_BYTES = 2**16  # a lazy pool puts an evaluated result above this size on disk


@dataclass(frozen=True)
class PoolUsage:
    constants: int
    total_bytes: int  # if all were dense
    live_bytes: int  # in memory now. A buffer counts once, however many constants read it


class Pool:
    def __init__(self, pipeline: str = "lazy") -> None:
        self.pipeline = pipeline
        self._scratch = ScratchFile()
        self._tensors: dict[int, ir.TensorProtocol] = {}  # by identity
        self._counted: set[Recipe] = set()
        self._buffers: set[int] = set()
        self._total_bytes = self._live_bytes = 0

    @property
    def usage(self) -> PoolUsage:
        return PoolUsage(len(self._tensors), self._total_bytes, self._live_bytes)

    def add(self, content: Recipe | ir.TensorProtocol, stickified: bool = False) -> ir.TensorProtocol:
        """The tensor for a constant. A recipe is computed now or left for later, as the pipeline has it."""
        if not isinstance(content, Recipe):
            tensor = content
        elif self.pipeline == "lazy" or (self.pipeline == "deferred" and stickified):
            tensor = waiting = RecipeTensor(content)
            waiting.needs_side_file = self.pipeline == "deferred"
        else:
            tensor = self._dense(content)
        if id(tensor) not in self._tensors and not tensor.dtype.is_string():
            self._tensors[id(tensor)] = tensor
            self._count(tensor)
        return tensor

    def keep(self, array: np.ndarray) -> Storage:
        """A place for a result that had to be computed already."""
        tensor = ir.Tensor(array)
        if self.pipeline != "lazy" or array.nbytes <= _MOST_KEPT_BYTES:
            return InMemory(tensor)
        with self._scratch.appending() as file:
            place = FileRange(self._scratch, file.tell(), tensor.dtype, array.shape)
            file.write(np.ascontiguousarray(array).data)
        return place

    def collect(self, roots: Iterable[ir.TensorProtocol]) -> None:
        """Let go of every constant but these. A buffer lives on while any of them reads it."""
        self._tensors, self._counted, self._buffers = {}, set(), set()
        self._total_bytes = self._live_bytes = 0
        for tensor in roots:
            self.add(tensor)

    def scrubbed(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """An ordinary dense tensor in place of a lazy one."""
        return labelled_as(tensor, self._dense(recipe_of(tensor)))

    def _dense(self, recipe: Recipe) -> ir.TensorProtocol:
        return ir.Tensor(materialize(recipe), recipe.dtype)

    def _count(self, tensor: ir.TensorProtocol) -> None:
        recipe = recipe_of(tensor)
        self._total_bytes += recipe.nbytes
        for step in recipe.walk(stop=self._counted.__contains__):
            self._counted.add(step)
            if step.stored and step.stored.resident:
                buffer = step.stored.tensor if isinstance(step.stored, InMemory) else step.stored
                self._live_bytes += 0 if id(buffer) in self._buffers else step.stored.resident
                self._buffers.add(id(buffer))
