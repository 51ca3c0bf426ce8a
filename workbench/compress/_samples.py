"""What the methods that run the model need of it, and of its samples."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from workbench._dataset import Feed
from workbench._errors import WorkbenchError
from workbench._sampling import Sample, sample
from workbench.compress._augment import augmented, is_pictures
from workbench.compress._pruning import Pruning
from workbench.graph._model import Model
from workbench.graph._nodes import name_of
from workbench.graph._session import refuse_sticks
from workbench.passes._pipeline import optimize
from workbench.runtime._feeds import Feeds, Input, check_feeds, settle_shapes

_MOST_BYTES = 2**29  # of samples. Where there are more, they are chosen from all over
_VIEWS, _VIEWS_EACH = 1000, 5  # of pictures, at most


def prepared(model: Model) -> Model:
    """With each layer's padding, bias and batch normalisation in the layer itself, in standard operators."""
    refuse_sticks(model._ir.graph)
    return optimize(model).model


def check_float32(pruning: Pruning) -> None:
    for target in pruning.targets:
        target.rows()  # refuses NaN
        if target.layer.weight.dtype != ir.DataType.FLOAT:
            raise WorkbenchError(f"'{target.layer.name}' is not float32, so it can be pruned by magnitude only.")


class Samples:
    """Calibration feeds. Where they are few and are pictures, zoomed and mirrored `views` of them follow.

    `given` of the `offered` are used. The first few of them, however many, are from all over the data.
    """

    def __init__(self, graph: ir.Graph, calibration: Iterable[Feeds], views: bool = True) -> None:
        _check_iterable(calibration)
        self._feeds = sample(calibration, _MOST_BYTES, functools.partial(_checked, graph))
        if not self._feeds:
            raise WorkbenchError("calibration has no samples in it.")
        self.given, self.offered, self.ended = len(self._feeds), self._feeds.offered, self._feeds.ended
        arrays = list(self._feeds[0].values())
        batch = len(arrays[0]) if views and len(arrays) == 1 and is_pictures(arrays[0]) else None
        self._count = max(self.given, min(_VIEWS // batch, _VIEWS_EACH * self.given)) if batch else self.given

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Feeds:
        ways, rng = ("mirror", "zoom") * (index >= self.given), np.random.default_rng(index)
        return {name: augmented(array, ways, rng) for name, array in self._feeds[index % self.given].items()}


def listed_samples(calibration: Iterable[Feeds] | None) -> Sample | None:
    """For going through them again and again. Copies of just those that a method would use."""
    if calibration is None:
        return None
    _check_iterable(calibration)
    return sample(calibration, _MOST_BYTES, _copied)


def _copied(feeds: Feeds, number: int) -> Feed:
    if not isinstance(feeds, Mapping):
        raise WorkbenchError(f"A calibration sample is a dict of arrays by input name, not a {type(feeds).__name__}.")
    return {name: np.array(array) for name, array in feeds.items()}


def _check_iterable(calibration: object) -> None:
    if isinstance(calibration, Mapping | str | np.ndarray) or not isinstance(calibration, Iterable):
        raise WorkbenchError(
            "calibration is an iterable of feeds, such as a dataset or [{'image': x}, ...], "
            f"not a {type(calibration).__name__}."
        )


def _checked(graph: ir.Graph, feeds: Feeds, number: int) -> Feed:
    """Copies, since a generator may fill the same array again. Sizes that are not static may differ between samples."""
    try:
        shapes = {name: np.shape(array) for name, array in feeds.items()} if isinstance(feeds, Mapping) else {}
        settle_shapes(graph, shapes, guess=lambda *_: 1)
        inputs = {name_of(v): replace(Input.of(v), shape=shapes.get(name_of(v)), order=None) for v in graph.inputs}
        arrays = {name: np.array(array) for name, array in check_feeds(inputs, feeds).items()}
    except (WorkbenchError, ValueError) as error:
        raise WorkbenchError(f"Calibration sample {number} does not fit the model. {error}") from error
    for name, array in arrays.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise WorkbenchError(f"Calibration sample {number} has NaN or infinity in '{name}'.")
    return arrays
