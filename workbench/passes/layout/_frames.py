"""Choosing a frame for every node, so that the fewest bytes are transposed.

Transposes are taken out of the picture. What is left is edges: each comes from its producer in one order of axes,
its readers each want one, and every other order than the producer's costs a Transpose. To choose among all orders at
once is NP-hard, so this takes expansion moves (Boykov, Veksler and Zabih, 2001). One order spreads from an edge over
its whole region, and a minimum cut says which nodes take it up. That is exact where two layouts compete.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from workbench._min_cut import Choices
from workbench.graph._nodes import dims_of, is_op, required
from workbench.graph._permutations import Perm, identity, inverse, perm_of, permute
from workbench.passes.layout._motion import Loops, Motion, frame_for, order_in


@dataclass(frozen=True)
class End:
    """Where an edge is made or read. With no node, it is an input or an output of the graph."""

    node: ir.Node | None
    position: int
    through: Perm  # the Transposes between the edge and its reader
    loops: Loops | None  # None if the order is fixed


@dataclass(eq=False)
class Edge:
    value: ir.Value
    producer: End
    readers: list[End] = field(default_factory=list)


_LARGE = 32  # nodes of a region
Frames = Mapping[ir.Node, Perm]
Price = Callable[[ir.Value, Perm, Perm, End], int]  # of an edge that comes in one order, to a reader of another


def look_through(value: ir.Value, graph: ir.Graph | None) -> ir.Value:
    while (node := value.producer()) and _perm(node, graph):
        value = required(node, 0)
    return value


@functools.lru_cache(maxsize=4096)
def _order_at(through: Perm, frame: Perm, loops: Loops) -> Perm:
    return permute(through, order_in(frame, loops))


def _is_a_vector(value: ir.Value) -> bool:
    """In any order it has the same bytes. A large region ends there, or the scales of a model with dynamic quantisation
    would join all its layers into one. A symbolic batch does not count."""
    return sum(size != 1 for axis, size in enumerate(dims_of(value) or ()) if axis or size) <= 1


def _perm(node: ir.Node, graph: ir.Graph | None) -> Perm | None:
    """Of a Transpose that the search can see through."""
    known = is_op(node, "Transpose") and node.graph is graph and required(node, 0).shape is not None
    return perm_of(node) if known and node.outputs[0].shape is not None else None


class Search:
    def __init__(
        self,
        graph: ir.Graph,
        motion_of: Callable[[ir.Node], Motion | None],
        price: Price,
        is_free: Callable[[ir.Value], bool],
    ) -> None:
        """`is_free` tells the constants that come in any order at no cost."""
        self._graph, self._motion_of, self._is_free = graph, motion_of, is_free
        self._price = functools.cache(price)
        self._edge = functools.cache(self._make_edge)
        self._ends = functools.cache(lambda node: list(self._find_ends(node)))
        self._frames: dict[ir.Node, Perm] = {}
        # Once it has made so many offers it repeats none, so the time is linear where nothing improves.
        self._patience, self._offered = 4096 + 16 * len(graph), set[tuple[ir.Node, Perm]]()

    def best_frames(self, transposes: Iterable[ir.Node]) -> Frames:
        """The nodes that should work in another frame than they do."""
        sources = (look_through(required(node, 0), self._graph) for node in transposes if _perm(node, self._graph))
        waiting = dict.fromkeys(self._edge(value) for value in sources if not self._is_free(value))
        seeds = dict(waiting)
        while waiting:
            tried, improved = set[tuple[Edge, Perm]](), False
            for edge in waiting:
                orders = dict.fromkeys(self._order(end, self._frames) for end in (edge.producer, *edge.readers))
                for order in orders if len(orders) > 1 else ():
                    if (edge, order) not in tried and (changed := self._try(self._spread(edge, order, tried))):
                        seeds |= changed
                        improved = True
            waiting = dict(seeds) if improved else {}
        return {node: frame for node, frame in self._frames.items() if frame != identity(len(frame))}

    def _spread(self, seed: Edge, order: Perm, tried: set[tuple[Edge, Perm]]) -> Frames:
        """The frames that would let `order` reach every node that it can without a Transpose."""
        proposal: dict[ir.Node, Perm] = {}
        queue, reached = [(seed, order)], {seed}
        for edge, order in queue:
            tried.add((edge, order))
            for end in (edge.producer, *edge.readers):
                if end.node is None or end.loops is None or end.node in proposal:
                    continue
                motion, current = self._motion(end.node), self._frame(end.node, self._frames)
                frame = frame_for(permute(inverse(end.through), order), end.loops, current)
                stale = self._patience < 0 and (end.node, frame) in self._offered
                if frame != current and not stale and motion.allows(frame):
                    proposal[end.node] = frame
                    self._offered.add((end.node, frame))
                    for other, own in self._ends(end.node):
                        if other not in reached and not (len(proposal) > _LARGE and _is_a_vector(other.value)):
                            reached.add(other)
                            queue.append((other, self._order(own, proposal)))
        self._patience -= len(proposal)
        return proposal

    def _try(self, proposal: Frames) -> dict[Edge, None]:
        """Take up the part of the proposal that saves most, if any saves. Gives the edges that this touches."""
        for credited in ("reader", "producer"):
            choices = Choices[ir.Node]()
            for edge in self._edges(proposal):
                self._charge(edge, proposal, choices, credited)
            chosen = choices.cheapest()
            change = {node: frame for node, frame in proposal.items() if node in chosen}
            touched = self._edges(change)
            if sum(self._cost(edge, change) - self._cost(edge, {}) for edge in touched) < 0:
                self._frames |= change
                return touched
        return {}

    def _charge(self, edge: Edge, proposal: Frames, choices: Choices[ir.Node], credited: str) -> None:
        """A cut cannot express every case, such as a Transpose that goes if either of its ends is chosen. Those are
        overcharged, so that a move never does harm: only one end is `credited` with the saving."""
        maker = edge.producer.node if edge.producer.loops is not None else None
        producer = [maker] if maker is not None and maker in proposal else []
        given = [self._order(edge.producer, frames) for frames in ({}, proposal)]

        # For each Transpose that may be needed: the readers that want it always, now, and once they are chosen.
        wants: dict[tuple[Perm, int, int], tuple[list[End], list[ir.Node], list[ir.Node]]] = {}
        for end in edge.readers:
            old, new = self._order(end, {}), self._order(end, proposal)
            for order in {old: None, new: None}:
                now, then = (self._price(edge.value, each, order, end) for each in given)
                always, leaving, coming = wants.setdefault((order, now, then), ([], [], []))
                if old == new or end.node is None:
                    always.append(end)
                else:
                    (leaving if order == old else coming).append(end.node)

        for (_, now, then), (always, leaving, coming) in wants.items():
            if always:
                choices.charge(now - then, spared=producer)
                choices.charge(then - now, chosen=producer)
                continue
            saving = max(now - then, 0) if leaving and credited == "producer" else 0
            choices.charge(saving, spared=producer)
            choices.charge(now - saving, spared=leaving)
            choices.charge(then - now, chosen=producer, spared=leaving)
            choices.charge(then, chosen=coming)
            choices.charge(now - then, chosen=coming, spared=producer)

    def _cost(self, edge: Edge, change: Frames) -> int:
        given = self._order(edge.producer, change)
        wanted = ((self._order(end, change), end) for end in edge.readers)
        return sum(price for _, price in {(order, self._price(edge.value, given, order, end)) for order, end in wanted})

    def _order(self, end: End, change: Frames) -> Perm:
        if end.node is None or end.loops is None:
            return end.through
        return _order_at(end.through, self._frame(end.node, change), end.loops)

    def _frame(self, node: ir.Node, change: Frames) -> Perm:
        return change.get(node) or self._frames.get(node) or identity(self._motion(node).loops)

    def _motion(self, node: ir.Node) -> Motion:
        motion = self._motion_of(node)
        assert motion is not None
        return motion

    def _edges(self, nodes: Iterable[ir.Node]) -> dict[Edge, None]:
        return dict.fromkeys(edge for node in nodes for edge, _ in self._ends(node))

    def _find_ends(self, node: ir.Node) -> Iterator[tuple[Edge, End]]:
        motion = self._motion(node)
        for position, loops in motion.inputs.items():
            value, through = required(node, position), identity(len(loops))
            while (transpose := value.producer()) and (perm := _perm(transpose, self._graph)):
                value, through = required(transpose, 0), permute(perm, through)
            if not self._is_free(value):
                yield self._edge(value), End(node, position, through, loops)
        for value in node.outputs[: len(motion.results)]:
            if value.name:
                yield (edge := self._edge(value)), edge.producer

    def _make_edge(self, value: ir.Value) -> Edge:
        assert value.shape is not None
        node, position, plain = value.producer(), value.index() or 0, identity(len(value.shape))
        motion = self._motion_of(node) if node and node.graph is self._graph else None
        loops = motion.results[position] if motion and position < len(motion.results) else None
        edge, views = Edge(value, End(node, position, plain, loops)), [(value, plain)]
        for view, through in views:
            if view.is_graph_output():
                edge.readers.append(End(None, 0, through, None))
            for reader, position in view.uses():
                if perm := _perm(reader, self._graph):
                    views.append((reader.outputs[0], permute(through, perm)))
                else:
                    motion = self._motion_of(reader) if reader.graph is self._graph else None
                    edge.readers.append(End(reader, position, through, motion.inputs.get(position) if motion else None))
        return edge
