"""A convolutional network in bytes: fitting it to the samples, and writing any set of its convolutions as Q/DQ."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from workbench._progress import progress
from workbench.compress._frontier import Pieces, watching
from workbench.compress._pool import digest
from workbench.compress._samples import Samples
from workbench.compress.quantize._activations import Quantiser
from workbench.compress.quantize._convolution import Convolution, Numbers
from workbench.compress.quantize._fit import relative_error
from workbench.compress.quantize._observed import Observed, Observer
from workbench.compress.quantize._points import Named, Point, Points, named
from workbench.compress.quantize._report import QuantizedLayer, Raw
from workbench.compress.quantize._rewrite import Rewriter
from workbench.compress.quantize._sites import Site
from workbench.compress.quantize._steps import Steps
from workbench.graph._nodes import is_op, name_of, required
from workbench.passes._editor import Editor


@dataclass(frozen=True)
class _Fitted:
    site: Site
    numbers: Numbers
    row: QuantizedLayer


class Network:
    """It knows nodes and values by their names, so it can write itself into any copy of the model."""

    def __init__(
        self, model: ir.Model, sites: Sequence[Site], products: Collection[str], samples: Samples, smooth: bool
    ) -> None:
        self._products, layers = products, {site.node: Convolution(site) for site in sites}
        points = self._points(model, {site.name for site in sites}, None)
        seen = _observe(model, list(points.all.values()), samples)
        readers = {value: [layers[x].by_group for x in value.consumers() if x in layers] for value in points.all}
        steps = Steps(points, seen, readers, smooth)
        self._quantisers = {name_of(value): quantiser for value, quantiser in steps.quantisers.items()}
        made, pieces = {point.maker: point.value for point in points.all.values()}, Pieces(model)
        self._ranks = {name_of(value): own.hardest[0].ndim for value, own in seen.items()}
        insists = sites[0].scheme.is_static
        heard = [value for value, own in seen.items() if own.is_telling or (insists and not own.is_silent)]
        self._known = {*map(named, heard), *map(named, points.joins)}
        self.unheard = [site.name for site in sites if named(required(site.node, 0)) not in self._known]
        self._fitted: dict[str, _Fitted] = {}
        for node, layer in progress("Quantising", list(layers.items()), unit=" layers"):
            before, own = steps.quantisers[source := required(node, 0)], seen[source]
            after = steps.quantisers[made[node]].factors if node in made else None
            numbers = layer.rounded(before, after, own.rows, steps.offsets[source])
            self._fitted[layer.site.name] = _Fitted(layer.site, numbers, _row(layer, numbers, before, own, pieces))

    def row(self, name: str) -> QuantizedLayer:
        return self._fitted[name].row

    def write(self, model: ir.Model, layers: Collection[str], editor: Editor) -> dict[str, Raw]:
        points, rewriter = self._points(model, layers, self._known), Rewriter(editor)
        convolutions = [node for node in model.graph if name_of(node) in layers]
        quantisers = {value: self._quantisers[name_of(value)] for value in points.all}
        following = dict(itertools.pairwise([None, *model.graph]))  # the first node follows the inputs
        carried, readers = _carried(points, quantisers), {*convolutions, *points.joins}
        for node in convolutions:
            fitted = self._fitted[name_of(node)]
            rewriter.put_convolution(node, fitted.numbers, fitted.site)
        for value, point in points.all.items():
            uses = [use for use in value.uses() if point.maker or use.node in readers]
            before, quantiser, rank = following[value.producer()], quantisers[value], self._ranks[name_of(value)]
            assert before is not None
            scaled = rewriter.put_point(before, value, quantiser, carried.get(point.maker), rank)
            unscaled = functools.cache(functools.partial(rewriter.unscaled, before, scaled, quantiser, rank))
            for reader, position in uses:
                editor.set_input(
                    reader, position, scaled if reader in carried or reader in convolutions else unscaled()
                )
        raw = {name_of(value): Raw(carried.get(point.maker), point.ceiling) for value, point in points.all.items()}
        for point in points.all.values():
            if point.ceiling and (activation := point.value.producer()):
                editor.replace(activation, required(activation, 0), keep_names=True)
        return raw

    def _points(self, model: ir.Model, layers: Collection[str], known: Container[Named] | None) -> Points:
        convolutions, products = ({x for x in model.graph if name_of(x) in own} for own in (layers, self._products))
        return Points(model.graph, convolutions, products, known)


def _carried(points: Points, quantisers: Mapping[ir.Value, Quantiser]) -> dict[ir.Node | None, np.ndarray | None]:
    """The nodes that can take their operands with the factors on, and the factors that their results then have."""
    carried: dict[ir.Node | None, np.ndarray | None] = {}
    for value, point in ((value, point) for value, point in points.all.items() if point.maker):
        assert point.maker is not None
        given = [quantisers[each].factors for each in point.maker.inputs if each and each in quantisers]
        if point.maker not in points.joins:
            carried[point.maker] = quantisers[value].factors
        elif is_op(point.maker, "Mul"):
            present = [factors for factors in given if factors is not None]
            carried[point.maker] = functools.reduce(np.multiply, present) if present else None
        elif not is_op(point.maker, "Concat") and all(factors is given[0] for factors in given):
            carried[point.maker] = given[0]
    return carried


def _observe(model: ir.Model, points: Sequence[Point], samples: Samples) -> dict[ir.Value, Observed]:
    """One sample at a time, in an order that does not depend on theirs."""
    run = watching(model, [point.value for point in points])
    observers = {point: Observer(name_of(point.value), len(samples), point.window) for point in points}

    for index in progress(
        "Calibrating", sorted(range(len(samples)), key=lambda at: digest(samples[at])), unit=" samples"
    ):
        values = run(samples[index])
        for point, observer in observers.items():
            observer.add(values[name_of(point.value)])
    return {point.value: observers.pop(point).observed() for point in points}


def _row(layer: Convolution, numbers: Numbers, before: Quantiser, seen: Observed, pieces: Pieces) -> QuantizedLayer:
    site, (x,), name = layer.site, seen.hardest.values(), name_of(required(layer.site.node, 0))
    received = before.received(x, 1)
    exact, rounded = (pieces.with_weight(site.node, layer.laid_out(each)) for each in (layer.weight, numbers.meant))
    bias = exact({name: np.zeros_like(x)})
    errors = (
        relative_error([(layer.weight, numbers.meant)]),
        relative_error([(exact({name: x}) - bias, rounded({name: received}) - bias)]),
    )
    scales = "per channel" if site.scheme.scales == "channel" else "per tensor"
    return QuantizedLayer(site.name, site.kind, "int8", scales, "static", before.factors is not None, *errors)
