"""The cheapest answers to many yes-or-no questions, as a minimum cut.

SciPy's maximum flow takes 32-bit capacities, which byte counts overflow, and importing it would double the time of a
compile from the cache. So this is Dinic's algorithm on Python's integers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
_SOURCE, _SINK = 0, 1  # the chosen end up on the source's side


class Choices(Generic[K]):
    def __init__(self) -> None:
        self._vertices: dict[K, int] = {}
        self._room: list[dict[int, float]] = [{}, {}]  # what each edge can still carry

    def charge(self, cost: int, *, chosen: Collection[K] | None = None, spared: Collection[K] | None = None) -> None:
        """`cost` is paid if any of `chosen` is chosen, and any of `spared` is not. A condition left out holds."""
        if cost <= 0 or any(group is not None and not group for group in (chosen, spared)):
            return
        tail = _SOURCE if chosen is None else self._any_of(chosen, inward=True)
        head = _SINK if spared is None else self._any_of(spared, inward=False)
        self._connect(tail, head, cost)

    def cheapest(self) -> set[K]:
        """Of the cheapest sets, the smallest. So it is empty unless choosing saves something."""
        while _SINK in (levels := self._levels()):
            self._saturate(levels)
        return {key for key, vertex in self._vertices.items() if vertex in levels}

    def _any_of(self, keys: Collection[K], inward: bool) -> int:
        for key in keys:
            if key not in self._vertices:
                self._vertices[key] = self._new_vertex()
        members = [self._vertices[key] for key in keys]
        if len(members) == 1:
            return members[0]
        hub = self._new_vertex()
        for member in members:
            self._connect(*((member, hub) if inward else (hub, member)), math.inf)
        return hub

    def _new_vertex(self) -> int:
        self._room.append({})
        return len(self._room) - 1

    def _connect(self, tail: int, head: int, room: float) -> None:
        self._room[tail][head] = self._room[tail].get(head, 0) + room
        self._room[head].setdefault(tail, 0)

    def _levels(self) -> dict[int, int]:
        """The distance of each vertex that the source can still reach."""
        levels, queue = {_SOURCE: 0}, [_SOURCE]
        for tail in queue:
            for head, room in self._room[tail].items():
                if room and head not in levels:
                    levels[head] = levels[tail] + 1
                    queue.append(head)
        return levels

    def _saturate(self, levels: dict[int, int]) -> None:
        """Fill every path that goes a level further at each step."""
        room, path = self._room, [_SOURCE]
        onward = {
            tail: [head for head in room[tail] if levels.get(head) == level + 1] for tail, level in levels.items()
        }
        while path:
            tail = path[-1]
            if tail == _SINK:
                edges = list(itertools.pairwise(path))
                flow = min(room[a][b] for a, b in edges)
                for a, b in edges:
                    room[a][b] -= flow
                    room[b][a] += flow
                del path[1 + next(index for index, (a, b) in enumerate(edges) if not room[a][b]) :]
            elif not onward[tail]:
                path.pop()
                if path:
                    onward[path[-1]].pop()
            elif room[tail][onward[tail][-1]]:
                path.append(onward[tail][-1])
            else:
                onward[tail].pop()
