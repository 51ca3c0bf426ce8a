"""`quantize`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from workbench._progress import progress
from workbench._sampling import Sample
from workbench.compress._frontier import Frontier, Pieces, Values
from workbench.compress._moved import MOST_SAMPLES, moved
from workbench.compress._samples import Samples
from workbench.compress.prune._prunable import expose_weights
from workbench.compress.quantize._fit import Fit, fit_attention, fit_layers
from workbench.compress.quantize._network import Network
from workbench.compress.quantize._report import QuantizeReport, Raw
from workbench.compress.quantize._rewrite import Rewriter
from workbench.compress.quantize._scheme import Scheme
from workbench.compress.quantize._sites import (
    WINDOWED,
    Site,
    find_sites,
    has_constant_bias,
    in_float32,
    nothing_to_quantise,
)
from workbench.compress.quantize._sparing import too_slow, too_wrong
from workbench.compress.quantize._ties import ties
from workbench.graph._model import Model, Result, check_model, weight_bytes
from workbench.graph._nodes import is_op, required
from workbench.graph._opset import with_opset
from workbench.graph._session import refuse_sticks
from workbench.graph._shapes import inferred_shapes
from workbench.graph.io._side_files import seal_sources
from workbench.passes._editor import Editor
from workbench.passes._pipeline import after_passes
from workbench.passes._purposes import QUANTISING
from workbench.passes._registry import Options
from workbench.runtime._feeds import Feeds
from workbench.runtime._weights import flattened

_SILENT = "its input is zero on every sample, so no static scale can be chosen"
_UNHEARD = "the samples show too little of its input to choose a static scale"


def quantize(
    model: Model,
    *,
    weights: str = "int8",
    activations: str | None = None,
    calibration: Iterable[Feeds] | None = None,
    scales: str | None = None,
    group_size: int | None = None,
    dynamic: bool | None = None,
    smooth: bool = True,
    timed: bool = False,
    layers: Iterable[str] | None = None,
    passes: Iterable[str] | None = None,
    disable: Iterable[str] | None = None,
    options: Options | None = None,
) -> Result[QuantizeReport]:
    """Optimise the model, and quantise its convolutions, matrix products and attention, as standard Q/DQ.

    weights:     "int8" or "int4".
    activations: "int8", "int4" or "float". By default int8 with int8 weights, and float with int4.
    calibration: unlabelled feeds, for static scales, smoothing, compensated rounding, and each layer's error. With it,
                 a convolutional network stays in bytes throughout. Without, only its pointwise layers are quantised.
    scales:      a weight has one for the "tensor", for each output "channel", or for each "group" of `group_size`
                 inputs of a channel. By default int8 has channels, or groups of 128, and int4 has groups of 32.
    dynamic:     True finds the activations' scales when the model runs, one for each row, and False fixes one for each
                 tensor. By default they are fixed wherever the calibration samples show that to be good enough.
    smooth:      with calibration, move a part of the loud channels' size from the activations into the weights.
    timed:       also time such a network's layers on this machine, and leave those in floats that are faster so.
    layers:      node names, or kinds: "matmul", "pointwise", "depthwise", "convolution", "attention". By default all,
                 but for a convolution that alone moves the outputs by over 5%; and a language model's head keeps int8
                 weights unless int4 is calibrated, and float activations unless they are asked for or calibrated.
                 An embedding table that is tied to the head shares its integers. Attention over a cache stays float.
    passes, disable, options: the passes to run first, as for `optimize`. The default leaves out `fold-transposes`.
    """
    check_model(model)
    scheme = Scheme.of(weights, activations, scales, group_size, dynamic, calibration is not None)
    refuse_sticks(model._ir.graph)
    seal_sources(model._ir)
    optimised = after_passes(Model(flattened(model), model._label), QUANTISING.choose(passes, disable, options))
    copy = with_opset(optimised.model.to_ir(), scheme.opset)
    exposed, raw = expose_weights(copy), dict[str, Raw]()
    with inferred_shapes(copy):
        sites, stayed_float = find_sites(copy.graph, layers, scheme)
        tied = {tie.head.node: tie for tie in ties(copy.graph)}
        sites = list(in_float32(sites, editor := Editor(copy)))
        samples = None if calibration is None else Samples(copy, calibration, views=False)
        with np.errstate(all="ignore"):  # an overflow is reported where it reaches an activation
            images = _convolutions(copy.graph, sites)
            products = [site for site in sites if site not in images]
            fits = {fit.site: fit for fit in _fits(copy, products, samples, smooth)}
            stayed_float |= {site.name: _SILENT for site in products if site not in fits}
            rows = {site.name: fit.row for site, fit in fits.items()}
            if images and samples:
                network = Network(copy, images, list(rows), samples, smooth)
                stayed_float |= _spared(copy, network, images, samples, layers is None, timed)
                chosen = {site.name: network.row(site.name) for site in images if site.name not in stayed_float}
                raw = network.write(copy, chosen, editor)
                rows |= chosen
        if not rows:
            raise nothing_to_quantise(stayed_float)
        rounded = {fit.site.weight_key: fit.weight for fit in fits.values() if fit.weight}  # the last fit of each
        rewriter = Rewriter(editor)
        for fit in (fits[site] for site in sites if site in fits):
            if fit.weight and (tie := tied.pop(fit.site.node, None)):
                rewriter.put_table(fit.site, fit.weight, tie, fit.quantisers[0].factors if fit.quantisers else None)
            elif fit.weight:
                rewriter.put_weight(fit.site, rounded[fit.site.weight_key])
            rewriter.put_activations(fit.site, fit.quantisers)
        for tie in tied.values():
            tie.restore(editor)
        for node in list(copy.graph) if images else ():
            rewriter.shield(node)
    quantised, given = Model(copy, model._label), samples.given if samples else Sample([], 0)
    report = QuantizeReport(
        weights=weights,
        activations=scheme.activations,
        **moved(model, quantised, given),
        samples=len(given),
        offered=given.offered,
        layers=tuple(rows[site.name] for site in sites if site.name in rows),
        stayed_float=stayed_float,
        passes=(*optimised.report.passes, exposed),
        bytes_before=weight_bytes(model._ir),
        bytes_after=weight_bytes(copy),
        opset_before=model._ir.opset_imports[""],
        opset_after=copy.opset_imports[""],
        _raw=raw,
    )
    return Result(quantised, report)


def _convolutions(graph: ir.Graph, sites: Sequence[Site]) -> list[Site]:
    """Those that are quantised together. Where all are pointwise, each can have the scales that suit it."""
    own = [
        x
        for x in sites
        if is_op(x.node, "Conv", "ConvTranspose") and x.node.graph is graph and has_constant_bias(x.node)
    ]
    return own if any(site.kind in WINDOWED for site in own) else []


def _spared(
    model: ir.Model, network: Network, sites: Sequence[Site], samples: Samples, freely: bool, timed: bool
) -> dict[str, str]:
    """Why each convolution that had better stay float does."""

    def with_integers(layers: Collection[str]) -> Model:
        network.write(trial := model.clone(), layers, Editor(trial))
        return Model(trial, "trial")

    def others() -> list[str]:
        return [site.name for site in sites if site.name not in spared]

    spared = dict.fromkeys(network.unheard, _UNHEARD)
    if timed and others():
        spared |= too_slow(with_integers, others(), samples.given[0])
    if freely and others():
        spared |= too_wrong(with_integers, others(), samples.given[:MOST_SAMPLES])
    return spared


def _fits(model: ir.Model, sites: Sequence[Site], samples: Samples | None, smooth: bool) -> Iterator[Fit]:
    """No sample is seen inside a subgraph, so products there are fitted as without calibration."""
    together: dict[object, list[Site]] = {}
    for site in sites:
        key = (required(site.node, 0), site.inner_axis, site.node.graph, site.scheme) if site.layer else site
        together.setdefault(key, []).append(site)
    pieces, least = Pieces(model), dict[object, np.ndarray]()
    positions = [pieces.places.get(own[0].node) for own in together.values()]
    frontier = Frontier([pieces], samples, [at for at in positions if at is not None]) if samples and sites else None
    for own, at in progress("Quantising", list(zip(together.values(), positions, strict=True)), unit=" layers"):
        live: list[Values] = [values for (values,) in frontier.advance(at)] if frontier and at is not None else []
        yield from fit_layers(own, live, smooth, least) if own[0].layer else fit_attention(own[0], live)
        live.clear()  # or the next values would have to fit in memory beside these
