"""Sparse least squares by ADMM, under a mask that tightens gradually (Boža, 2024)."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from workbench.compress.prune._regression import Regression, expected_spread

_PULL = 0.02  # toward the original weights, for inputs that are divided by their spread
# Each is for a round of steps. A low one lets the mask change, and a high one settles it.
_PENALTIES = (0.1, 0.15, 0.3, 0.6)
_STEPS, _REFITS = 9, 3
_RESTORED = 0.65  # the power of a channel's lost spread that is given back
_MOST_GAIN = 1.5  # a channel that lost more than this is mostly noise, which is not worth scaling up

Zeros = Callable[[np.ndarray, float], np.ndarray]  # from scores and the share of the way, the weights that go


def solve(data: Regression, weight: np.ndarray, has_bias: bool, zeros: Zeros) -> tuple[np.ndarray, np.ndarray, float]:
    """The sparse weight, its bias, and the relative error that is left. It overwrites `data.x`.

    `weight` is [group, output channel, input].
    """
    problem = _Problem(data, weight, has_bias)
    sparse, dual = problem.original, np.zeros_like(weight)
    ramp = _STEPS * (len(_PENALTIES) - 1)
    for turn, penalty in enumerate(_PENALTIES):
        inverse = _inverse(problem.gram, penalty)
        target = problem.target(sparse) if turn else problem.plain_target
        for step in range(turn * _STEPS, (turn + 1) * _STEPS):
            loose = (target + penalty * sparse - dual) @ inverse + dual / penalty
            gone = zeros(np.abs(loose), 1 - max(0, 1 - (step + 1) / ramp) ** 3)
            sparse = np.where(gone, 0, loose)
            dual = penalty * (loose - sparse)
    for _ in range(_REFITS):
        sparse = _refit(problem.gram, problem.target(sparse), sparse, ~gone)
    return problem.answer(sparse)


class _Problem:
    """With the inputs centred and divided by their spread, so that a weight's size tells its effect."""

    def __init__(self, data: Regression, weight: np.ndarray, has_bias: bool) -> None:
        self._data, self._has_bias, self._count, x = data, has_bias, len(data.x), data.x
        mean = x.mean(0, dtype=np.float64).astype(np.float32) * has_bias
        x -= mean
        spread = expected_spread(x)
        x /= spread
        self._x = self._grouped(x, len(weight))
        self._mean, self._spread = (each.reshape(len(weight), 1, -1) for each in (mean, spread))
        self.original = weight * self._spread
        self.gram = np.stack([each.T @ each for each in self._x]) / np.float32(len(x))
        self.gram += _PULL * np.eye(weight.shape[2], dtype=np.float32)
        self._offset = data.y.mean(0) * has_bias
        self.plain_target = self._correlated(data.y)

    def target(self, weight: np.ndarray) -> np.ndarray:
        """Where the activation would hide a difference, the present result will do as the one that is wanted."""
        data = self._data
        if data.least is data.most:
            return self.plain_target
        wanted = self._wanted(self._predict(weight))
        self._offset = wanted.mean(0) * self._has_bias
        return self._correlated(wanted)

    def answer(self, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """Least squares shrinks each result, and over many layers the signal would fade. So most of that is undone."""
        got = self._predict(weight)
        gain = np.clip(self._data.y.std(0) / (got.std(0) + 1e-20), 1, _MOST_GAIN) ** _RESTORED
        plain = weight * gain.reshape(len(weight), -1, 1) / self._spread
        error = np.linalg.norm(self._wanted(got) - got) / (np.linalg.norm(self._data.y - self._offset) or 1)
        return plain, self._offset - (plain * self._mean).sum(2).ravel(), float(error)

    def _predict(self, weight: np.ndarray) -> np.ndarray:
        return (self._x @ weight.mT).swapaxes(0, 1).reshape(self._count, -1) + self._offset

    def _wanted(self, got: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(got, self._data.least), self._data.most)

    def _correlated(self, y: np.ndarray) -> np.ndarray:
        return self._grouped(y, len(self._x)).mT @ self._x / np.float32(self._count) + _PULL * self.original

    @staticmethod
    def _grouped(rows: np.ndarray, groups: int) -> np.ndarray:
        return rows.reshape(len(rows), groups, -1).swapaxes(0, 1)


def _inverse(gram: np.ndarray, penalty: float) -> np.ndarray:
    from scipy.linalg import lapack

    def of(matrix: np.ndarray) -> np.ndarray:
        upper = lapack.spotri(lapack.spotrf(matrix + penalty * np.eye(len(matrix), dtype=np.float32))[0])[0]
        return upper + np.triu(upper, 1).T

    return np.stack([of(matrix) for matrix in gram])


def _refit(gram: np.ndarray, target: np.ndarray, weight: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Conjugate gradients on the weights that are kept, for all output channels at once."""

    def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return (a * b).sum(2, keepdims=True)

    direction = residual = (target - weight @ gram) * kept
    for _ in range(_STEPS):
        bent, size = direction @ gram * kept, dot(residual, residual)
        length = size / (dot(direction, bent) + 1e-30)
        weight, residual = weight + length * direction, residual - length * bent
        direction = residual + dot(residual, residual) / (size + 1e-30) * direction
    return weight
