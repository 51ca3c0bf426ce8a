"""Pruning whole channels and heads, which leaves a smaller dense model."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from workbench._drift import answers, drift_of, pairs
from workbench._errors import WorkbenchError
from workbench._progress import progress
from workbench._sampling import Sample
from workbench.backends._partition import can_pass
from workbench.compress._frontier import Values, watching
from workbench.compress._moved import moved
from workbench.compress._samples import THREADS, Samples
from workbench.compress.prune._cutting import cut_units, put_constant
from workbench.compress.prune._links import Group, Links
from workbench.compress.prune._patterns import CHANNELS, as_rows, from_rows
from workbench.compress.prune._prunable import expose_weights, prunable_layers
from workbench.compress.prune._pruning import put_bias
from workbench.compress.prune._ranking import Reading, rank
from workbench.compress.prune._regression import own_bias
from workbench.compress.prune._report import PrunedLayer, PruneReport
from workbench.compress.prune._shares import Costs, Dial, Settings, cheaper_and_cheaper, first_within
from workbench.graph._layers import as_layer, layers_of
from workbench.graph._model import Model, Result
from workbench.graph._nodes import constant, is_op, name_of, required
from workbench.graph._session import open_session
from workbench.graph._shapes import inferred_shapes
from workbench.graph.io._side_files import seal_sources
from workbench.passes._editor import Editor
from workbench.passes._report import PassSummary
from workbench.runtime._examples import example_feeds

_MOST_SAMPLES, _PROBE_SAMPLES = 400, 24
_PROBED = 0.02  # the error in its readers at which a group's harm to the outputs is measured
_LEAST_KEPT = 1 / 8


class Channels:
    """It ranks each group's units once, for any number of widths. A *setting* is a place in a group's `widths`."""

    def __init__(
        self, model: Model, passes: Sequence[PassSummary], samples: Samples | None, layers: Iterable[str] | None
    ) -> None:
        """`passes` are those that the model has been through."""
        seal_sources(model._ir)
        self.whole, self._label, self._given = model.to_ir(), model._label, samples.given if samples else Sample([], 0)
        self._passes = (*passes, expose_weights(self.whole))
        chosen = {each.name for each in prunable_layers(self.whole, "all" if layers is None else layers)}
        with inferred_shapes(self.whole):
            self._layers = {name_of(node): layer for node in self.whole.graph if (layer := as_layer(node))}
        self._shapes = _shapes(self.whole, samples[0] if samples else example_feeds(model))
        self._links = Links(self.whole, self._shapes)
        self.groups = [group for group in self._links.groups if chosen.issuperset(group.writers)]
        if not self.groups:
            raise WorkbenchError(_nothing_to_narrow(bool(self._links.groups), bool(self._layers)))
        self.widths = [_widths(group) for group in self.groups]
        self._readings = [[Reading(self._layers[x], own) for x, own in g.readers.items()] for g in self.groups]
        self._observe(samples) if samples else self._assume()
        self._rankings = [rank(own) for own in progress("Ranking channels", self._readings, unit=" groups")]
        self._gains = self._measure_gains(samples) if samples else [1.0] * len(self.groups)

    def settings_for(self, share: float, scope: str) -> Settings:
        """With which this share of the weights goes, or as many as can."""
        dials, weights = self.dials(), self._weights()
        if scope in ("global", "speed"):
            path = list(cheaper_and_cheaper(dials, self._weights(per_pixel=scope == "speed")))
        else:
            kept = np.linspace(1, 0, 257)
            path = [tuple(int(np.abs(own / own[0] - each).argmin()) for own in self.widths) for each in kept]
        return first_within(path, dials, weights, 1 - share)

    def result(self, settings: Settings, scope: str) -> Result[PruneReport]:
        model, layers, given = self.narrowed(settings), [], self._given
        after = {layer.name: layer for layer in layers_of(model._ir)}
        for name, size in self._weights().items():
            old, new = self._layers[name], after[name]
            gone = int(size) - math.prod(new.weight.shape)
            layers.append(PrunedLayer(name, old.kind, int(size), gone, channels=(old.channels, new.channels)))
        share = sum(each.zeros for each in layers) / sum(each.weights for each in layers)
        found = share, "reconstruction" if given else "magnitude", scope, CHANNELS, tuple(layers), self._passes
        drift = moved(Model(self.whole, self._label), model, given)
        return Result(model, PruneReport(*found, **drift, samples=len(given), offered=given.offered))

    def narrowed(self, settings: Settings) -> Model:
        return self._without([own[0] - own[at] for own, at in zip(self.widths, settings, strict=True)])

    def dials(self) -> list[Dial]:
        """By which a layer's cost goes with its number of weights, and another node's with its channels."""
        dials = []
        for group, widths, ranking, gain in zip(self.groups, self.widths, self._rankings, self._gains, strict=True):
            left: dict[str, np.ndarray] = {}
            for cut in self._links.cuts:
                if (cut.what, cut.position) == ("constant", 1) and (each := np.mean(cut.numbers == group.units[0])):
                    left[cut.node] = left.get(cut.node, 1) * (1 - each * (widths[0] - widths))
            others = dict.fromkeys(sorted(group.nodes), widths / widths[0])
            dials.append(Dial(gain * ranking.errors[widths[0] - widths], others | left))
        return dials

    def _weights(self, per_pixel: bool = False) -> Costs:
        """Of the layers that can be narrowed. Or their multiply-adds."""
        touched = {name for group in self.groups for name in group.nodes}
        return {
            name: math.prod(layer.weight.shape)
            * (math.prod(self._shapes[name_of(layer.node.outputs[0])]) / layer.channels if per_pixel else 1)
            for name, layer in self._layers.items()
            if name in touched
        }

    def _without(self, counts: Sequence[int]) -> Model:
        editor = Editor(copy := self.whole.clone())
        gone = [ranking.order[:count] for ranking, count in zip(self._rankings, counts, strict=True)]
        for layer in layers_of(copy):
            own = [(x, units) for xs, units in zip(self._readings, gone, strict=True) for x in xs if len(units)]
            if own := [(reading, units) for reading, units in own if reading.layer.name == layer.name]:
                weight, bias = layer.weight.evaluate(), own_bias(layer)
                rows, bias = as_rows(weight, layer.output_axis).astype(np.float64), bias if bias is None else bias * 1.0
                for reading, units in own:
                    reading.make_up(rows, bias, units)
                put_constant(
                    editor, layer.node, 1, from_rows(rows, weight.shape, layer.output_axis).astype(weight.dtype)
                )
                if bias is not None and bias.any():
                    put_bias(editor, layer.node, bias.astype(weight.dtype))
        links = Links(copy, self._shapes)  # a layer may have gained a bias
        cut_units(editor, links.cuts, np.concatenate([g.units[own] for g, own in zip(self.groups, gone, strict=True)]))
        return Model(copy, self._label)

    def _observe(self, samples: Samples) -> None:
        readings = [(x, required(x.layer.node, 0)) for own in self._readings for x in own]
        run, rng = watching(self.whole, [value for _, value in readings]), np.random.default_rng(0)
        for index in progress("Calibrating", range(min(len(samples), _MOST_SAMPLES)), unit=" samples"):
            values = run(samples[index])
            for reading, value in readings:
                reading.add(values[name_of(value)], rng)

    def _assume(self) -> None:
        """A channel is as loud as the weights that write it."""
        for group, readings in zip(self.groups, self._readings, strict=True):
            loudness = np.ones(len(group.units))
            for cut in self._links.cuts:
                layer = self._layers.get(cut.node)
                if layer and cut[1:4] == ("constant", 1, layer.output_axis) and group.units[0] in cut.numbers:
                    own = np.bincount(cut.numbers, np.square(layer.matrix(), dtype=np.float64).sum(1))[group.units]
                    loudness *= own / (own.mean() or 1)
            for reading in readings:
                reading.assume(loudness)

    def _measure_gains(self, samples: Samples) -> list[float]:
        """For each group, the outputs' squared drift over its readers' squared error."""
        feeds = [samples[index] for index in range(min(len(samples), _PROBE_SAMPLES))]

        def outputs(counts: Sequence[int]) -> list[Values]:
            session = open_session(self._without(counts), threads=THREADS, optimized=True, spin=False)
            return [answers(session.run(each)) for each in feeds]

        nothing, gains = [0] * len(self.groups), []
        expected = outputs(nothing)
        for index, ranking in enumerate(progress("Measuring sensitivity", self._rankings, unit=" groups")):
            count = int(np.clip(np.searchsorted(ranking.errors, _PROBED), 1, len(ranking.order) - 1))
            got = outputs([*nothing[:index], count, *nothing[index + 1 :]])
            both = (pair for each in zip(got, expected, strict=True) for _, *pair in pairs(*each))
            drift = drift_of((a, b) for a, b in both if b.dtype.kind == "f" and a.shape == b.shape)
            gains.append(1.0 if drift is None else min(drift, 1e3) ** 2 / (ranking.errors[count] or 1))
        return gains


def _shapes(model: ir.Model, feeds: Values) -> dict[str, tuple[int, ...]]:
    values = [x for node in model.graph if not is_op(node, "Constant") for x in node.outputs if x.name]
    arrays = watching(model, [x for x in values if not constant(x) and (x.type is None or can_pass(x))])(feeds)
    return {name: array.shape for name, array in arrays.items() if isinstance(array, np.ndarray)}


def _widths(group: Group) -> np.ndarray:
    """In units, from all of them down. The channels that stay fill whole vectors, or a kernel would gain nothing."""
    units = len(group.units)
    lanes = next(size for least, size in ((128, 16), (32, 8), (16, 4), (0, 1)) if units * group.channels >= least)
    step = lanes // math.gcd(lanes, group.channels)
    fewer = np.arange((units - 1) // step, 0, -1) * step
    return np.append(units, fewer[fewer >= units * _LEAST_KEPT])


def _nothing_to_narrow(some_can: bool, has_floats: bool) -> str:
    if not has_floats:
        return "Channels are taken out of layers with float weights. Prune them first, and quantise the result."
    if some_can:
        return "Nothing to prune: channels go from all the layers that are added together, so layers= must name all."
    return (
        "Nothing to prune: every layer's channels reach an output, or an operator that needs them all, "
        "such as a LayerNormalization or a grouped Conv. Choose a pattern of zeros."
    )
