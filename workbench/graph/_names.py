"""Names for nodes and values that are unique in the whole model, subgraphs included."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import onnx_ir as ir

from workbench.graph._nodes import values_of


class Names:
    def __init__(self, items: Iterable[ir.Node | ir.Value]) -> None:
        """Takes over the items' names. Of several with one name, the first keeps it."""
        items = list(items)
        self._taken = {item.name for item in items}
        self._suffixes: Counter[str] = Counter()
        seen = set()
        for item in items:
            if not item.name or item.name in seen:
                item.name = self.fresh(item.name or (item.op_type if isinstance(item, ir.Node) else "value"))
            seen.add(item.name)

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._suffixes[wanted] += 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._taken.add(name)
        return name


def name_everything(model: ir.Model) -> tuple[Names, Names]:
    """The names of the nodes and of the values. The main graph comes first, so its interface keeps its names."""
    return Names(model.graph.all_nodes()), Names(value for graph in model.graphs() for value in values_of(graph))
