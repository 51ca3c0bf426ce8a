"""The order in which a group's units go, and how those that stay make up for them.

This is Optimal Brain Surgeon (Hassibi and Stork, 1992) on whole channels. A channel is predicted from the others at
the same pixel, and the layers that read it add its weights to theirs. So what costs is only what cannot be predicted.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from workbench._arithmetic import ceil_div
from workbench.compress._samples import finite
from workbench.compress.prune._patterns import as_rows
from workbench.compress.prune._regression import own_bias
from workbench.graph._layers import Layer
from workbench.graph._nodes import is_op

_MOST_PIXELS = 256  # of each sample
_UNSEEN = 1e-3  # of the mean variance. A channel that is quiet on the samples may not always be
_MOST_ROUNDS = 256


class Reading:
    """What one layer sees of a group's units. A unit's several channels, as a head's, count as so many pixels."""

    def __init__(self, layer: Layer, columns: np.ndarray) -> None:
        self.layer, self.columns = layer, columns
        # A bias cannot stand in for a constant channel where a window hangs over the edge.
        self.centred = own_bias(layer) is not None and math.prod(layer.weight.shape[2:]) == 1
        self._count, self._sums, self._products = 0, np.zeros(columns.shape), np.zeros((len(columns),) * 2)

    def add(self, x: np.ndarray, rng: np.random.Generator) -> None:
        rows = np.moveaxis(x, 1, -1) if is_op(self.layer.node, "Conv") else np.atleast_2d(x)
        total = math.prod(rows.shape[:-1])
        picked = np.unravel_index(rng.choice(total, min(total, _MOST_PIXELS), replace=False), rows.shape[:-1])
        units = finite(rows[picked].astype(np.float32))[:, self.columns]
        self._count, self._sums = self._count + len(units), self._sums + units.sum(0, np.float64)
        flat = units.swapaxes(0, 1).reshape(len(self.columns), -1)
        self._products += flat @ flat.T

    def assume(self, variances: np.ndarray) -> None:
        """In place of samples."""
        self._count, self._products = 1, np.diag(variances)

    @property
    def mean(self) -> np.ndarray:
        return self._sums / max(self._count, 1) * self.centred

    def covariance(self) -> np.ndarray:
        """With few samples for its size, it is drawn toward its diagonal."""
        units, each = self.columns.shape
        whole = (self._products / max(self._count, 1) - self.mean @ self.mean.T) / each
        own, trust = np.maximum(whole.diagonal(), 0), self._count * each / (self._count * each + units)
        return trust * whole + np.diag((1 - trust) * own + _UNSEEN * own.mean() + 1e-30)

    def weights(self) -> np.ndarray:
        """A column for each unit."""
        rows = as_rows(self.layer.weight.evaluate(), self.layer.output_axis)[:, self.columns]
        return np.moveaxis(rows, 1, -1).reshape(-1, len(self.columns)).astype(np.float64)

    def make_up(self, rows: np.ndarray, bias: np.ndarray | None, gone: np.ndarray) -> None:
        """For these units, in a weight as [output channel, input channel, tap]. Its zeros stay."""
        covariance, kept = self.covariance(), np.setdiff1d(np.arange(len(self.columns)), gone)
        from_kept = np.linalg.solve(covariance[np.ix_(kept, kept)], covariance[np.ix_(kept, gone)])
        lost, own = rows[:, self.columns[gone]], rows[:, self.columns[kept]]
        added = np.moveaxis(np.tensordot(lost, from_kept, (1, 1)), -1, 1) * (own != 0)
        rows[:, self.columns[kept]] = own + added
        if self.centred and bias is not None:
            shift = np.tensordot(lost[..., 0], self.mean[gone]) - np.tensordot(added[..., 0], self.mean[kept])
            bias += shift * self.layer.node.attributes.get_float("alpha", 1.0)


@dataclass(frozen=True)
class Ranking:
    order: np.ndarray  # of the units, from the first to go
    errors: np.ndarray  # with none gone, one gone, and so on: the readers' squared errors, relative to their results


def rank(readings: Sequence[Reading]) -> Ranking:
    inverses, weights = [], []
    for reading in readings:
        covariance, weight = reading.covariance(), reading.weights()
        inverses.append(np.linalg.inv(covariance))
        weights.append(weight / (math.sqrt(np.sum(weight @ covariance * weight)) or 1))
    left, order, errors = np.arange(len(inverses[0])), list[int](), [0.0]
    at_once = ceil_div(len(left), _MOST_ROUNDS)
    while len(left):
        costs = sum(np.einsum("ij,ij->j", w, w) / h.diagonal() for w, h in zip(weights, inverses, strict=True))
        gone, kept = np.split(np.argsort(costs, kind="stable"), [at_once])
        order += left[gone].tolist()
        errors += (errors[-1] + np.cumsum(np.asarray(costs)[gone])).tolist()
        for index, (w, h) in enumerate(zip(weights, inverses, strict=True)):
            spread = np.linalg.solve(h[np.ix_(gone, gone)], h[np.ix_(gone, kept)])
            weights[index] = w[:, kept] - w[:, gone] @ spread
            inverses[index] = h[kept][:, kept] - h[np.ix_(kept, gone)] @ spread
        left = left[kept]
    return Ranking(np.array(order), np.array(errors))
