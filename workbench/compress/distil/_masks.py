"""Gradual pruning (Zhu and Gupta, 2017), in which a weight that has gone may come back."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from workbench.compress.distil._network import Network, Tensors, to_numpy
from workbench.compress.prune._patterns import as_rows, from_rows
from workbench.compress.prune._pruning import Pruning

_PRUNED, _SETTLED = 0.5, 0.75  # shares of the run: when the last weight goes, and when none comes back any more
_CHOICES = 100  # times that the masks are chosen until the first of those
_FADING = 0.98  # of a weight that has gone, at each choice
_LEAST_GRADIENT = 0.3  # of the mean in its layer


class Masks:
    def __init__(self, student: Network, pruning: Pruning, share: float, regrows: bool) -> None:
        """With `regrows`, each layer starts with the zeros that the student has, and keeps its part of them."""
        self._pruning, self._share, self._regrows = pruning, share, regrows
        self.weights = [student.tensors[target.value] for target in pruning.targets]
        self._gone = [(weight == 0) & regrows for weight in self.weights]
        self._first = torch.tensor([gone.double().mean() for gone in self._gone])
        self._unseen = [torch.zeros_like(weight) for weight in self.weights if regrows]  # those that go on learning
        self._had = [torch.tensor(target.layer.weight.evaluate() == 0) for target in pruning.targets if regrows]

    def share_at(self, done: float) -> float:
        """It rises fast at first, while there is slack."""
        start = self._starting_share()
        return start + (self._share - start) * _ramp(done)

    @torch.no_grad()
    def update(self, step: Callable[[], object], gradients: Sequence[Tensor], before: float, after: float) -> None:
        """Take the optimiser's step, which goes from one share of the run to another."""
        for weight, unseen in zip(self.weights, self._unseen, strict=False):
            weight += unseen
        step()
        if not self._regrows:
            self._hide()
        if _choices(after) > _choices(before) and before < (_SETTLED if self._regrows else _PRUNED):
            self._choose(_ramp(after), gradients)
            self._hide(_FADING)
        else:
            self._hide()

    def state(self) -> Tensors:
        names = [target.layer.name for target in self._pruning.targets]
        state = {f"zeros/{name}": gone for name, gone in zip(names, self._gone, strict=True)}
        state |= {f"unseen/{name}": unseen for name, unseen in zip(names, self._unseen, strict=False)}
        return state | ({"first": self._first} if self._regrows else {})

    def _starting_share(self) -> float:
        sizes = [each.size for each in self._pruning.targets]
        return float(self._first.numpy() @ sizes / sum(sizes))

    def _hide(self, fading: float = 1) -> None:
        for weight, gone, unseen, had in zip(self.weights, self._gone, self._unseen, self._had, strict=False):
            torch.mul(weight.masked_fill_(had.to(weight.device), 0), gone, out=unseen).mul_(fading)
        for weight, gone in zip(self.weights, self._gone, strict=True):
            weight.masked_fill_(gone, 0)

    def _choose(self, ramp: float, squares: Sequence[Tensor]) -> None:
        """A weight counts by its size times that of its gradient, which no scaling changes."""
        targets, pattern = self._pruning.targets, self._pruning.pattern
        gradients = (square.sqrt() + 1e-12 for square in squares)
        if self._regrows:  # or else any newcomer would oust the weights of a channel that no view has woken yet
            gradients = (each + _LEAST_GRADIENT * each.mean() for each in gradients)
        scores = [
            as_rows(to_numpy(weight.abs() * gradient), target.layer.output_axis)
            for target, weight, gradient in zip(targets, self.weights, gradients, strict=True)
        ]
        if (start := self._starting_share()) > 0:  # every layer loses the same share of what it has left
            first = self._first.numpy()
            shares = (first + ramp * (1 - first) * max(self._share - start, 0) / max(1 - start, 1e-9)).tolist()
        elif self._pruning.scope in ("global", "speed"):
            shares = pattern.global_shares(scores, ramp * self._share)
        else:
            shares = [ramp * share for share in self._pruning.shares(self._share)]
        for target, gone, own, share in zip(targets, self._gone, scores, shares, strict=True):
            gone.copy_(torch.from_numpy(from_rows(pattern.zeros(own, share), gone.shape, target.layer.output_axis)))


def _choices(done: float) -> int:
    return math.floor(_CHOICES * done / _PRUNED + 1e-9)


def _ramp(done: float) -> float:
    return 1 - (1 - min(_choices(done) / _CHOICES, 1)) ** 3
