"""`quantize`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from workbench._progress import progress
from workbench.compress._frontier import Frontier, Pieces, Values
from workbench.compress._prunable import expose_weights
from workbench.compress._samples import Samples
from workbench.compress.quantisation._fit import Fit, fit_attention, fit_layers
from workbench.compress.quantisation._report import QuantizeReport
from workbench.compress.quantisation._rewrite import Rewriter
from workbench.compress.quantisation._scheme import Scheme
from workbench.compress.quantisation._sites import Site, find_sites
from workbench.graph._model import Model, Result, check_model, weight_bytes
from workbench.graph._nodes import required
from workbench.graph._opset import with_opset
from workbench.graph._session import refuse_sticks
from workbench.graph._shapes import inferred_shapes
from workbench.passes._pipeline import optimize
from workbench.runtime._feeds import Feeds
from workbench.runtime._weights import flattened


def quantize(
    model: Model,
    *,
    weights: str = "int8",
    activations: str = "int8",
    calibration: Iterable[Feeds] | None = None,
    scales: str | None = None,
    group_size: int | None = None,
    dynamic: bool | None = None,
    smooth: bool = True,
    layers: Iterable[str] | None = None,
) -> Result[QuantizeReport]:
    """Optimise the model, and quantise its matrix products, pointwise convolutions and attention, as standard Q/DQ.

    weights:     "int8" or "int4".
    activations: "int8", "int4" or "float".
    calibration: unlabelled feeds, for static scales, smoothing, int4's compensated rounding, and each layer's error.
    scales:      a weight has one for the "tensor", for each output "channel" (the default), or for each "group" of
                 `group_size` inputs of a channel (by default 128).
    dynamic:     True finds the activations' scales when the model runs, one for each row, and False fixes one for each
                 tensor. By default they are fixed wherever the calibration samples show that to be good enough.
    smooth:      with calibration, move a part of the loud channels' size from the activations into the weights.
    layers:      node names, or kinds: "matmul", "pointwise", "attention". By default all.
    """
    check_model(model)
    scheme = Scheme.of(weights, activations, scales, group_size, dynamic, calibration is not None)
    refuse_sticks(model._ir.graph)
    optimised = optimize(Model(flattened(model), model._label), disable=["fold-transposes"])  # it makes MatMuls Gemms
    copy = with_opset(optimised.model.to_ir(), scheme.opset)
    expose_weights(copy)
    with inferred_shapes(copy):
        sites, stayed_float = find_sites(copy.graph, layers, scheme.has_activations)
        samples = None if calibration is None else Samples(copy.graph, calibration, views=False)
        with np.errstate(all="ignore"):  # an overflow is reported where it reaches an activation
            fits = {fit.site: fit for fit in _fits(copy, sites, scheme, samples, smooth)}
        rewriter = Rewriter(copy)
        for fit in map(fits.__getitem__, sites):
            if fit.weight:
                rewriter.put_weight(fit.site, fit.weight)
            rewriter.put_activations(fit.site, fit.quantisers)
    report = QuantizeReport(
        weights=weights,
        activations=activations,
        samples=len(samples) if samples else 0,
        layers=tuple(fits[site].row for site in sites),
        stayed_float=stayed_float,
        bytes_before=weight_bytes(model._ir),
        bytes_after=weight_bytes(copy),
        opset_before=model._ir.opset_imports[""],
        opset_after=copy.opset_imports[""],
    )
    return Result(Model(copy, model._label), report)


def _fits(
    model: ir.Model, sites: Sequence[Site], scheme: Scheme, samples: Samples | None, smooth: bool
) -> Iterator[Fit]:
    together: dict[object, list[Site]] = {}
    for site in sites:
        together.setdefault((required(site.node, 0), site.inner_axis) if site.layer else site, []).append(site)
    pieces = Pieces(model)
    positions = [pieces.places[own[0].node] for own in together.values()]
    frontier = Frontier([pieces], samples, positions) if samples else None
    for own, position in progress("Quantising", list(zip(together.values(), positions, strict=True)), unit=" layers"):
        live: list[Values] = [values for (values,) in frontier.advance(position)] if frontier else []
        yield from fit_layers(own, scheme, live, smooth) if own[0].layer else [fit_attention(own[0], scheme, live)]
        live.clear()  # or the next values would have to fit in memory beside these
