"""Choosing the numbers for one product, or for several layers that read one value.

There is no fit for a product whose scale must be static, if the samples leave it silent.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from workbench._errors import WorkbenchError
from workbench.compress._frontier import Values
from workbench.compress._samples import finite
from workbench.compress.quantize._activations import Choosing, Quantiser
from workbench.compress.quantize._observed import Observed
from workbench.compress.quantize._report import QuantizedLayer
from workbench.compress.quantize._sites import Site
from workbench.compress.quantize._weights import Grid, Rounded, rounded
from workbench.graph._nodes import dims_of, is_op, name_of, required

_MOST_COMPENSATED = 2**14  # inputs of a layer, whose moments then take about 8 GB to factor
_HEAD_DAMPING = 0.1  # holds a head's weights near their own values, which are also a tied table's embeddings


@dataclass(frozen=True)
class Fit:
    site: Site
    quantisers: Sequence[Quantiser]  # for its first operands
    weight: Rounded | None
    row: QuantizedLayer


def fit_layers(
    sites: Sequence[Site], samples: Sequence[Values], smooth: bool, least: dict[object, np.ndarray]
) -> Iterator[Fit]:
    """`least` gathers each weight's least scales, so the last fit of a shared weight suits all of its readers."""
    first, scheme, matrices = sites[0], sites[0].scheme, [_matrix(site) for site in sites]
    smooth = smooth and not any(site.shares_weight for site in sites)  # or each would need a copy of its own
    inputs = [values[name_of(required(first.node, 0))] for values in samples]
    seen = Observed.of(name_of(required(first.node, 0)), inputs, first.rows) if samples else None
    if seen and seen.is_silent and scheme.is_static:
        return
    narrow = scheme.if_compensated if seen and _can_narrow(first, seen) else None
    scheme = narrow or scheme
    most_rows = max(map(len, seen.hardest.values())) if seen else 1
    grids = [scheme.grid(site.name, matrix.shape[1], most_rows) for site, matrix in zip(sites, matrices, strict=True)]

    quantiser = Quantiser.dynamic(scheme.activation_type(signed=False)) if scheme.has_activations else None
    if quantiser and seen:
        choosing = Choosing(quantiser, seen, np.concatenate(matrices), grids[0].dtype.bitwidth)
        quantiser = choosing.best(scheme.dynamic, smooth)
    factors = np.float32(1) if quantiser is None or quantiser.factors is None else quantiser.factors

    moments = None
    if seen and seen.is_telling and scheme.weights == "int4" and seen.rows.shape[1] <= _MOST_COMPENSATED:
        rows = seen.rows * factors
        rows /= np.abs(rows).max() or 1
        moments = rows.T @ rows
        if narrow:
            moments[np.diag_indices_from(moments)] += _HEAD_DAMPING * moments.diagonal().mean()

    def received(x: np.ndarray) -> np.ndarray:
        return quantiser.round_trip(quantiser.smoothed(x, first.inner_axis), first.shared_axes(0)) if quantiser else x

    hardest = [finite(inputs[at]) for at in seen.hardest] if seen else []
    judged = [(first.rows(x), first.rows(received(x))) for x in hardest]
    own = [quantiser] if quantiser else []
    for site, matrix, grid in zip(sites, matrices, grids, strict=True):
        steering = None if site.shares_weight else moments
        least[site.weight_key] = np.maximum(least.get(site.weight_key, 0), _least_scales(site, quantiser))
        stored = (weight := rounded(matrix / factors, grid, steering, least[site.weight_key])).matrix()
        errors = (
            relative_error([(matrix, stored * factors)]),
            relative_error((x @ matrix.T, y @ stored.T) for x, y in judged),
        )
        row = QuantizedLayer(
            site.name,
            site.kind,
            scheme.weights,
            _described(grid),
            _described_activations(own),
            np.ndim(factors) > 0,
            *errors,
        )
        yield Fit(site, own, weight, row)


def fit_attention(site: Site, samples: Sequence[Values]) -> Iterator[Fit]:
    """The right operand is signed and has no zero point, which spares the kernel the left one's row sums."""
    a, b, scheme = required(site.node, 0), required(site.node, 1), site.scheme
    depth = max([(dims_of(a) or (0,))[-1] or 0, *(values[name_of(a)].shape[-1] for values in samples)])
    scheme.check_depth(site.name, depth, scheme.activation_type(signed=True))

    left = Quantiser.dynamic(scheme.activation_type(signed=False), has_negatives=not is_op(a.producer(), "Softmax"))
    right = Quantiser.dynamic(scheme.activation_type(signed=True))
    judged = []
    if samples:
        xs, ys = ([values[name_of(operand)] for values in samples] for operand in (a, b))
        seen = _observed(name_of(a), xs), _observed(name_of(b), [y.mT for y in ys])
        if scheme.is_static and any(each.is_silent for each in seen):
            return
        left, right = (Choosing(*each).best(scheme.dynamic) for each in zip((left, right), seen, strict=True))
        hardest = seen[0].hardest | seen[1].hardest
        judged = [(finite(xs[at]), finite(ys[at])) for at in hardest if xs[at].size and ys[at].size]
    error = relative_error((x @ y, left.round_trip(x) @ right.round_trip(y, site.shared_axes(1))) for x, y in judged)
    row = QuantizedLayer(site.name, site.kind, "-", "-", _described_activations([left, right]), False, None, error)
    yield Fit(site, [left, right], None, row)


def _can_narrow(head: Site, seen: Observed) -> bool:
    """It takes groups, and a token for each of the head's inputs."""
    (tokens, width), narrow = seen.rows.shape, head.scheme.if_compensated
    is_compensated = seen.is_telling and not head.shares_weight and width <= min(tokens, _MOST_COMPENSATED)
    return bool(narrow and is_compensated and narrow.grid(head.name, width).group)


def _observed(name: str, arrays: Sequence[np.ndarray]) -> Observed:
    """Where the samples' sequences differ in length, the shorter rows get zeros."""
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
    if quantiser is None or quantiser.scale is None:
        return np.zeros(site.layer.channels)
    return np.nan_to_num(site.largest_bias / (float(quantiser.scale) * 2**29), posinf=0)


def _described(grid: Grid) -> str:
    return f"groups of {grid.group}" if grid.group else "per channel" if grid.per_channel else "per tensor"


def _described_activations(quantisers: Sequence[Quantiser]) -> str:
    return ", ".join("dynamic" if each.scale is None else "static" for each in quantisers) or "float"


def relative_error(pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> float | None:
    """The worst."""
    sums = [(np.square(x - y, dtype=float).sum(), np.square(x, dtype=float).sum()) for x, y in pairs]
    errors = [math.sqrt(missed / (length or 1)) for missed, length in sums]
    return max(errors) if errors and np.isfinite(sums).all() else None
