"""Running a graph a piece at a time, on many samples, in bounded memory."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench._drift import answers
from workbench._onnxruntime import Session
from workbench.backends._partition import cut_out
from workbench.compress._samples import THREADS, Samples
from workbench.graph._model import Model
from workbench.graph._nodes import held_by, is_op, name_of, reads, required
from workbench.graph._session import open_session

Values = Mapping[str, Any]
_KEPT_BYTES = 2**30  # of activations


def watching(model: ir.Model, values: Sequence[ir.Value]) -> Callable[[Values], Values]:
    """A function from feeds to these inner values, with the inputs."""
    computed = list(dict.fromkeys(value for value in values if value.producer()))
    whole = cut_out(model, list(model.graph), list(model.graph.inputs), computed)
    for value in whole.graph.inputs:
        if value.const_value is not None:
            whole.graph.register_initializer(value)
    session = open_session(Model(whole, "watched"), threads=THREADS, optimized=False, spin=False) if computed else None
    defaults = {name_of(value): recipe.evaluate() for value in model.graph.inputs if (recipe := held_by(value))}
    return lambda feeds: {**defaults, **feeds, **(session.run(feeds) if session else {})}


class Pieces:
    """A position is the number of nodes that have run. A piece keeps the weights that it was first run with."""

    def __init__(self, model: ir.Model) -> None:
        self.model, self.nodes = model, list(model.graph)
        self.places = {node: at for at, node in enumerate(self.nodes)}
        self._born = dict.fromkeys(model.graph.inputs, 0)
        self._born |= {value: at + 1 for at, node in enumerate(self.nodes) for value in node.outputs}
        self._dies = {value: at for at, node in enumerate(self.nodes) for value in reads(node) if value in self._born}
        outputs = answers({name_of(value): value for value in model.graph.outputs}).values()
        self._dies |= {value: len(self.nodes) for value in outputs if value in self._born}
        self._defaults = {name_of(v): recipe.evaluate() for v in model.graph.inputs if (recipe := held_by(v))}
        self._types: dict[str, ir.TensorType] = {}  # ONNX infers none after an operator of another domain
        self._session = functools.lru_cache(maxsize=4)(self._open)
        self._live = functools.lru_cache(maxsize=8)(self._live_at)

    def run(self, values: Values, start: int, stop: int) -> Values:
        """From the values that are live at one position, to those at a later one."""
        values = self._defaults | dict(values)
        self._note_types(values)
        if opened := self._session(start, stop):
            session, inputs = opened
            values |= session.run({name: values[name] for name in inputs})
            self._note_types(values)
        return {name_of(value): values[name_of(value)] for value in self._live(stop)}

    def with_weight(self, node: ir.Node, weight: np.ndarray) -> Callable[[Values], np.ndarray]:
        """A layer alone, with another weight."""
        piece, inputs = self._cut(self.places[node], self.places[node] + 1, node.outputs)
        required(piece.graph[0], 1).const_value = ir.Tensor(weight)
        session = open_session(Model(piece, "piece"), threads=THREADS, optimized=False, spin=False)
        return lambda values: session.run({name: values[name] for name in inputs})[name_of(node.outputs[0])]

    def forget(self) -> None:
        """After a weight has changed."""
        self._session.cache_clear()

    def _note_types(self, values: Values) -> None:
        for name in values.keys() - self._types.keys():
            if isinstance(array := values[name], np.ndarray):
                self._types[name] = ir.TensorType(ir.DataType.from_numpy(array.dtype))

    def _live_at(self, position: int) -> list[ir.Value]:
        return [value for value, last in self._dies.items() if self._born[value] <= position <= last]

    def _open(self, start: int, stop: int) -> tuple[Session, Sequence[str]] | None:
        if not (results := [value for value in self._live(stop) if self._born[value] > start]):
            return None
        piece, inputs = self._cut(start, stop, results)
        optimized = not any(is_op(node, "QuantizeLinear") for node in piece.graph)  # it would round float weights
        # An arena would hold the room of all the samples' results for as long as the session or one of them lives.
        session = open_session(Model(piece, "piece"), threads=THREADS, optimized=optimized, spin=False, arena=False)
        return session, inputs

    def _cut(self, start: int, stop: int, results: Sequence[ir.Value]) -> tuple[ir.Model, list[str]]:
        nodes = self.nodes[start:stop]
        inputs = list(dict.fromkeys(v for node in nodes for v in reads(node) if self._born.get(v, stop) <= start))
        piece = cut_out(self.model, nodes, inputs, results)
        for value in piece.graph.inputs:
            value.const_value, value.type = None, value.type or self._types.get(name_of(value))
        return piece, [name_of(value) for value in inputs]


class Frontier:
    """The live values of a few networks with the same nodes, for as many samples as fit.

    Early layers have large maps, so few samples fit, and few are needed. The others join in further on.
    """

    def __init__(self, networks: Sequence[Pieces], samples: Samples, positions: Sequence[int]) -> None:
        """It will stop at each of `positions`, in order."""
        self._networks, self._samples = networks, samples
        self._kept: list[tuple[Values, ...]] = []
        self._position, values, sizes = 0, samples[0], []
        for start, stop in itertools.pairwise([0, *positions]):
            sizes.append(len(networks) * _size(values := networks[0].run(values, start, stop)))
        # A sample that would be dropped at a wider layer further on is not worth running from the start.
        widest = reversed(list(itertools.accumulate(reversed(sizes), max)))
        self._counts = {at: max(1, _KEPT_BYTES // max(size, 1)) for at, size in zip(positions, widest, strict=True)}

    def advance(self, position: int) -> list[tuple[Values, ...]]:
        self._kept, self._position = list(self._fitting(position)), position
        return self._kept

    def _fitting(self, position: int) -> Iterator[tuple[Values, ...]]:
        room, earlier = _KEPT_BYTES, self._kept[::-1]
        self._kept.clear()  # so that each sample's old values go as its new ones come
        for index in range(min(len(self._samples), self._counts[position])):
            start, live = (
                (self._position, earlier.pop()) if earlier else (0, (self._samples[index],) * len(self._networks))
            )
            live = tuple(each.run(values, start, position) for each, values in zip(self._networks, live, strict=True))
            yield live
            if (room := room - sum(map(_size, live))) < 0:  # some are larger than the first
                return


def _size(values: Values) -> int:
    return sum(getattr(each, "nbytes", 0) for each in values.values())
