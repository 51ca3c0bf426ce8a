"""A decoder's keys and values, kept from one call to the next."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from workbench._errors import WorkbenchError
from workbench._forks import new_lock
from workbench.backends._stage import Room, Sizes
from workbench.graph._nodes import name_of
from workbench.graph._sizes import is_symbolic
from workbench.graph._sizing import Symbols, at_sizes, shape_of
from workbench.lower._appends import ROOM_NAME
from workbench.runtime._code import Code
from workbench.runtime._feeds import Feeds
from workbench.runtime._instance import Instance

_LEAST_ROOM = 256


class Cache:
    """Get one from `fn.cache()`. It goes on with the weights that the function had then."""

    def __init__(self, instance: Instance) -> None:
        code, self._instance, self._lock = instance.code, instance, new_lock()
        self._appends, presents = code.appends, {each.present for each in code.appends}
        if not code.appends or code.sizing is None:
            raise WorkbenchError(
                "The function has no cache. That is an output which is Concat(input, new) along a symbolic size, "
                "with a kernel of backend='cpu'."
            )
        self._sizing, pasts = code.sizing, {each.past for each in code.appends}
        self._inputs = {name: each for name, each in code.inputs.items() if name not in pasts}
        self._outputs = [name for name in code.outputs if name not in presents]
        shapes = {name_of(value): shape_of(value) or () for value in code.source.model.graph.outputs}
        self._pasts = {str(self._sizing.inputs[each.past][each.axis]) for each in code.appends}  # their symbols
        self._ends = {shapes[each.present][each.axis] for each in code.appends}
        self._rooms, self._room, self._length = dict[str, Room](), 0, 0
        self._others: Symbols = {}  # the symbols of their other axes, such as the batch

    @property
    def length(self) -> int:
        """The tokens that it holds."""
        return self._length

    def run(self, feeds: Feeds) -> dict[str, Any]:
        """As `fn.run`, less the `past` inputs and the `present` outputs. If it fails, the cache is as it was."""
        arrays = self._instance.checked(feeds, self._inputs)
        with self._lock:
            symbols = self._sizing.solve({name: np.shape(array) for name, array in arrays.items()})
            for name, size in (dict.fromkeys(self._pasts, self._length) | dict(self._others)).items():
                if symbols.setdefault(name, size) != size:
                    raise WorkbenchError(f"{name} is {size} in the cache, and {symbols[name]} in the feeds.")
            if not self._length:
                self._start(symbols)
            self._sizing.check(symbols)
            length, *others = {at_sizes(end, symbols) for end in self._ends}
            if others:
                raise WorkbenchError("The function's caches do not all grow alike. Pass them on with fn.run.")
            if length > self._room:
                self._enlarge(max(length + length // 2, _LEAST_ROOM), symbols)
            sizes = Sizes(symbols | {ROOM_NAME: self._room}, self._rooms)
            outputs = self._instance.run_checked(arrays, sizes, self._outputs)
            if not self._length:
                self._others = {name: symbols[name] for name in self._symbols() - self._pasts}
            self._length = length
        return outputs

    def rewind(self, length: int = 0) -> None:
        """Forget all but the first tokens. An empty cache takes any batch again."""
        with self._lock:
            if not isinstance(length, numbers.Integral) or not 0 <= length <= self._length:
                raise WorkbenchError(f"The cache can go back to a length from 0 to {self._length}, not {length!r}.")
            self._length, self._others = int(length), self._others if length else {}

    def _symbols(self) -> set[str]:
        sizes = {size for each in self._appends for size in self._sizing.inputs[each.past]}
        return {str(size) for size in sizes if not isinstance(size, int)}

    def _start(self, symbols: dict[str, int]) -> None:
        symbols |= self._sizing.implied(symbols)
        if missing := sorted(self._symbols() - symbols.keys()):
            raise WorkbenchError(f"No feed tells the cache's size {missing[0]}. Give it to wb.compile, in shapes=.")
        self._rooms, self._room = {}, 0

    def _enlarge(self, room: int, symbols: Symbols) -> None:
        rooms = {}
        for past, _, axis in self._appends:
            shape = [at_sizes(size, symbols) for size in self._sizing.inputs[past]]
            rooms[past] = Room(shape, self._instance.code.inputs[past].dtype, axis, room)
            if self._length:
                rooms[past].start(self._length)[...] = self._rooms[past].start(self._length)
        self._rooms, self._room = rooms, room


def takes_any_step(code: Code) -> bool:
    """Whether it has a cache, and a call may add any number of tokens to that."""
    graph = code.source.model.graph
    shapes = {name_of(value): shape_of(value) or () for value in (*graph.inputs, *graph.outputs)}
    return any(is_symbolic(shapes[present][axis] - shapes[past][axis]) for past, present, axis in code.appends)
