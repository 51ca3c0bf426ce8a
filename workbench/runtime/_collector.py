"""Reading weights into the forms that a function's code takes."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from workbench._errors import WorkbenchError
from workbench._progress import progress
from workbench.backends._backend import Choice, Plan
from workbench.backends._memory import allocate
from workbench.backends._packing import Packing, Read
from workbench.constants._recipe import Recipe
from workbench.graph._layers import Layer
from workbench.graph._model import Model
from workbench.graph._nodes import name_of
from workbench.lower._places import Slot
from workbench.runtime._bundle import end_to_end
from workbench.runtime._code import Code
from workbench.runtime._weightless import Weightless
from workbench.runtime._weights import Weights, find_weights

Constants = dict[Packing, np.ndarray]


def weights_for(source: Weightless, model: Model) -> Weights:
    """Unread."""
    return find_weights(model, source.weights | source.sized_weights, source.fingerprint)


def reader_for(source: Weightless, model: Model, weights: Weights | None = None) -> Read:
    """Gives each constant of the graph, by replaying the passes on the model's weights.

    `weights` spares looking for them in the very model that was compiled.
    """
    found = weights_for(source, model) if weights is None else weights
    shared: dict[Recipe, Recipe] = {}  # the other steps are let go, since they may hold what they evaluated

    def read(slot: Slot) -> np.ndarray:
        try:
            recipe = source.recipe_for(slot).replay(found, ChainMap(new := dict[Recipe, Recipe](), shared))
            shared.update((step, again) for step, again in new.items() if step in source.shared_steps)
            return recipe.evaluate()
        except WorkbenchError as error:
            raise WorkbenchError(f"Cannot collect '{slot.name}' from '{model._label}'. {error}") from error

    return read


class Collector:
    """One collection. It packs a constant at a time, and checks each mask against the plan on the way."""

    def __init__(self, code: Code, read: Read) -> None:
        self.code, self._read = code, read
        self._zeros: dict[str, float] = {}
        self._layers: dict[str, list[Layer]] = {}
        for layer in code.layers.values():
            self._layers.setdefault(name_of(layer.value), []).append(layer)

    def pack(self, packing: Packing) -> np.ndarray:
        try:
            return packing.pack(self._checked)
        except MemoryError as error:
            raise WorkbenchError(f"There is no memory to collect '{packing.name}'.") from error

    def in_one_block(self) -> Constants:
        """At the offsets of the symbol table. Sparse ones are packed first, since their masks decide their sizes."""
        packings = self.code.bundle.packings
        early = {p: self.pack(p) for p in with_progress(p for p in packings if p.is_sparse)}
        sizes = [early[p].nbytes if p.is_sparse else p.nbytes for p in packings]
        *offsets, end = end_to_end(sizes)
        block = allocate(end)
        constants = {p: block[offset:][:size] for p, offset, size in zip(packings, offsets, sizes, strict=True)}
        for packing in with_progress(packings):
            constants[packing][:] = early.pop(packing) if packing.is_sparse else self.pack(packing)
        return constants

    @property
    def layers(self) -> Plan:
        """The plan, with the zeros that were found."""
        return {name: _updated(choice, self._zeros.get(name)) for name, choice in self.code.plan.items()}

    def _checked(self, slot: Slot) -> np.ndarray:
        array = self._read(slot)
        for layer in (each for each in self._layers.get(slot.name, ()) if each.name not in self._zeros):
            if (zeros := layer.share_of_zeros(array)) < (least := self.code.plan[layer.name].least_zeros):
                raise WorkbenchError(
                    f"The mask of '{slot.name}' cannot use the compiled kernels: it has {zeros:.1%} zeros, and "
                    f"'{layer.name}' has a sparse kernel that is for {least:.0%} or more. Give this model to "
                    "wb.compile, or compile with sparse=True, which takes any mask however slow that is."
                )
            self._zeros[layer.name] = zeros
        return array


def with_progress(packings: Iterable[Packing]) -> Iterable[Packing]:
    return progress("Collecting", list(packings), unit=" constants")


def _updated(choice: Choice, zeros: float | None) -> Choice:
    if zeros is not None and choice.zeros is not None and abs(zeros - choice.zeros) >= 0.005:
        return replace(choice, zeros=zeros, reason=f"{choice.reason}; it was planned for {choice.zeros:.0%}")
    return choice if zeros is None else replace(choice, zeros=zeros)
