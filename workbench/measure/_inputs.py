"""What the configurations of a model are run on."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import onnx_ir as ir

from workbench._dataset import Dataset
from workbench._errors import WorkbenchError
from workbench._sampling import bytes_of, spread
from workbench.graph._model import Model
from workbench.measure._trials import GivenFeeds, several
from workbench.runtime._examples import example_feeds, shapes_of, usual_shapes
from workbench.runtime._feeds import Feeds, Shapes, copy_feeds

_MOST_PICTURE_BYTES = 2**29


@dataclass(frozen=True)
class Inputs:
    shapes: Shapes | None = None
    data: Dataset | None = None
    feeds: list[Feeds] | None = None  # to compare results on. Without any, they are made up

    @classmethod
    def of(cls, model: Model, shapes: Shapes | None, data: Dataset | None, feeds: GivenFeeds | None) -> Inputs:
        if data is not None and (not isinstance(data, Dataset) or not len(data)):
            raise WorkbenchError(f"data must be a wb.zoo.Dataset with pictures in it, not {data!r:.200}.")
        settled = None if shapes is None else usual_shapes(model._ir.graph, shapes)
        if feeds is None and data is None:
            return cls(settled and {name: settled[name] for name in shapes or ()})
        picture: list[Feeds] = [] if data is None else [next(iter(data))]
        given = picture if feeds is None else [_storable(model._ir.graph, each) for each in several(feeds)]
        sizes = shapes_of(given[0])
        if picture and shapes_of(picture[0]) != sizes:
            raise WorkbenchError(f"The data comes as {shapes_of(picture[0])}, and the first feeds must too.")
        if settled and any(list(settled.get(name, ())) != own for name, own in sizes.items()):
            raise WorkbenchError(f"The {'data comes' if picture else 'feeds come'} as {sizes}, so leave shapes= out.")
        return cls(settled if feeds is None else {name: tuple(own) for name, own in sizes.items()}, data, given)

    def timed(self, model: Model) -> Feeds:
        return self.feeds[0] if self.feeds else example_feeds(model, self.shapes)

    def sizes(self, model: Model) -> Shapes:
        """Of the feeds that are timed, as far as any can be made."""
        with contextlib.suppress(WorkbenchError):
            given = shapes_of(self.feeds[0]) if self.feeds else usual_shapes(model._ir.graph, self.shapes)
            return {name: tuple(shape) for name, shape in given.items()}
        return {}

    def scored(self) -> Dataset | None:
        """As many labelled pictures as a worker is given, from all over the data."""
        if (data := self.data) is None or data.labels is None:
            return None
        return data._part(spread(len(data))[: max(_MOST_PICTURE_BYTES // bytes_of(next(iter(data))), 1)])


def _storable(graph: ir.Graph, feeds: Feeds) -> Feeds:
    """Copies, in types that a file can hold without pickling."""
    if lists := [value.name for value in graph.inputs if not isinstance(value.type, ir.TensorType)]:
        raise WorkbenchError(f"The input '{lists[0]}' is not a tensor, so it cannot be fed here. Use wb.diff.")
    return {name: x.astype(str) if x.dtype == object else x for name, x in copy_feeds(graph, feeds).items()}
