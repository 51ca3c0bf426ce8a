"""Choosing the numbers for one product, or for several layers that read one value."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from workbench._errors import WorkbenchError
from workbench.compress._frontier import Values
from workbench.compress.quantisation._activations import Choosing, Observed, Quantiser
from workbench.compress.quantisation._report import QuantizedLayer
from workbench.compress.quantisation._scheme import Scheme
from workbench.compress.quantisation._sites import Site
from workbench.compress.quantisation._weights import Grid, Rounded, rounded
from workbench.graph._nodes import dims_of, is_op, name_of, required

_JUDGED = 4  # samples that an error is measured on
_MOST_COMPENSATED = 2**14  # inputs of a layer, whose moments then take about 8 GB to factor


@dataclass(frozen=True)
class Fit:
    site: Site
    quantisers: Sequence[Quantiser]  # for its first operands
    weight: Rounded | None
    row: QuantizedLayer


def fit_layers(sites: Sequence[Site], scheme: Scheme, samples: Sequence[Values], smooth: bool) -> Iterator[Fit]:
    first, matrices = sites[0], [_matrix(site) for site in sites]
    smooth = smooth and not any(site.shares_weight for site in sites)  # or each would need a copy of its own
    grids = [scheme.grid(site.name, matrix.shape[1]) for site, matrix in zip(sites, matrices, strict=True)]
    inputs = [values[name_of(required(first.node, 0))] for values in samples]
    seen = Observed.of(name_of(required(first.node, 0)), inputs, first.rows) if samples else None

    quantiser = Quantiser.dynamic(scheme.activation_type(signed=False)) if scheme.has_activations else None
    if quantiser and seen:
        choosing = Choosing(quantiser, seen, np.concatenate(matrices), grids[0].dtype.bitwidth)
        quantiser = choosing.best(scheme.dynamic, smooth)
    factors = np.float32(1) if quantiser is None or quantiser.factors is None else quantiser.factors

    moments = None
    if seen and scheme.weights == "int4" and seen.rows.shape[1] <= _MOST_COMPENSATED:
        rows = seen.rows * factors
        rows /= np.abs(rows).max() or 1
        moments = rows.T @ rows

    def received(x: np.ndarray) -> np.ndarray:
        return quantiser.round_trip(quantiser.smoothed(x, first.inner_axis), first.shared_axes(0)) if quantiser else x

    judged = [(first.rows(x), first.rows(received(x))) for x in inputs[:_JUDGED] if x.size]
    own = [quantiser] if quantiser else []
    for site, matrix, grid in zip(sites, matrices, grids, strict=True):
        steering = None if site.shares_weight else moments
        stored = (weight := rounded(matrix / factors, grid, steering, _least_scales(site, quantiser))).matrix()
        errors = _error([(matrix, stored * factors)]), _error((x @ matrix.T, y @ stored.T) for x, y in judged)
        row = QuantizedLayer(
            site.name, site.kind, _described(grid), _described_activations(own), np.ndim(factors) > 0, *errors
        )
        yield Fit(site, own, weight, row)


def fit_attention(site: Site, scheme: Scheme, samples: Sequence[Values]) -> Fit:
    """The right operand is signed and has no zero point, which spares the kernel the left one's row sums."""
    a, b = required(site.node, 0), required(site.node, 1)
    depth = max([(dims_of(a) or (0,))[-1] or 0, *(values[name_of(a)].shape[-1] for values in samples)])
    scheme.check_depth(site.name, depth, scheme.activation_type(signed=True))

    left = Quantiser.dynamic(scheme.activation_type(signed=False), has_negatives=not is_op(a.producer(), "Softmax"))
    right = Quantiser.dynamic(scheme.activation_type(signed=True))
    if not scheme.dynamic:
        left = Choosing(left, _observed(name_of(a), samples)).best(scheme.dynamic)
        right = Choosing(right, _observed(name_of(b), samples)).best(dynamic=False)
    judged = [
        (x, y) for values in samples[:_JUDGED] if (x := values[name_of(a)]).size and (y := values[name_of(b)]).size
    ]
    error = _error((x @ y, left.round_trip(x) @ right.round_trip(y, site.shared_axes(1))) for x, y in judged)
    return Fit(
        site,
        [left, right],
        None,
        QuantizedLayer(site.name, site.kind, "-", _described_activations([left, right]), False, None, error),
    )


def _observed(name: str, samples: Sequence[Values]) -> Observed:
    """Where the samples' sequences differ in length, the shorter rows get zeros."""
    arrays = [values[name] for values in samples]
    width = max(x.shape[-1] for x in arrays)
    return Observed.of(name, arrays, lambda x: np.pad(x.reshape(-1, x.shape[-1]), [(0, 0), (0, width - x.shape[-1])]))


def _matrix(site: Site) -> np.ndarray:
    assert site.layer is not None
    if not np.isfinite(matrix := site.layer.matrix()).all():
        raise WorkbenchError(f"The weight of '{site.name}' holds NaN or infinity, so it cannot be quantised.")
    return matrix


def _least_scales(site: Site, quantiser: Quantiser | None) -> np.ndarray:
    """ONNX Runtime turns a bias into int32 steps of the two scales' product, which a nearly dead channel overflows."""
    assert site.layer is not None
    if quantiser is None or quantiser.scale is None or site.shares_weight or (bias := site.bias) is None:
        return np.zeros(site.layer.channels)
    return np.nan_to_num(np.abs(bias) / (float(quantiser.scale) * 2**29), posinf=0)


def _described(grid: Grid) -> str:
    return f"groups of {grid.group}" if grid.group else "per channel" if grid.per_channel else "per tensor"


def _described_activations(quantisers: Sequence[Quantiser]) -> str:
    return ", ".join("dynamic" if each.scale is None else "static" for each in quantisers) or "float"


def _error(pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> float | None:
    sums = [(np.square(x - y, dtype=float).sum(), np.square(x, dtype=float).sum()) for x, y in pairs]
    missed, length = np.sum(sums, axis=0) if sums else (math.nan, 1)
    return math.sqrt(missed / (length or 1)) if math.isfinite(missed + length) else None
