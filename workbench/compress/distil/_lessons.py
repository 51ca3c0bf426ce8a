"""What the student is to learn: from labels and the teacher's scores, or from the teacher alone."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from workbench._drift import answers
from workbench._errors import WorkbenchError
from workbench.compress._outputs import comparison_for
from workbench.compress.distil._network import Feeds, Network, to_numpy
from workbench.graph._nodes import name_of

_TEMPERATURE, _SMOOTHING = 2.0, 0.1
_OUTPUTS, _FEATURES = 2.0, 5.0  # the weights of their relative squared errors, beside the scores' divergence


def labelled_loss(student: Network, teacher: Network, feeds: Feeds, labels: np.ndarray, share: float) -> Tensor:
    """`share` of it comes from the teacher."""
    name = next(iter(student.outputs.values()))
    scores, wanted = student(feeds, [name], True)[name].flatten(1), torch.tensor(labels, device=student.device).long()
    loss = (1 - share) * functional.cross_entropy(scores, wanted, label_smoothing=_SMOOTHING)
    return loss + share * _divergence(scores, teacher(feeds, [name])[name].flatten(1)) if share else loss


class Imitation:
    """Of the teacher's outputs (Hinton et al., 2015), and of those inner features that have kept their shapes."""

    @torch.no_grad()
    def __init__(self, student: Network, teacher: Network, example: Feeds) -> None:
        self._student, self._teacher = student, teacher
        names = {*teacher.outputs.values(), *student.outputs.values(), *student.features()}
        own, theirs = student(example, names), teacher(example, names)
        self._features = [x for x in student.features() if x in theirs and theirs[x].shape == own[x].shape]
        self._outputs = []  # the student's value, the teacher's, and whether they are scores
        for value in answers({name_of(value): value for value in teacher.model.graph.outputs}).values():
            ours, taught = student.outputs[name_of(value)], teacher.outputs[name_of(value)]
            if theirs[taught].is_floating_point():
                self._outputs.append((ours, taught, comparison_for(value, to_numpy(theirs[taught])) == "top"))
        if not self._outputs and not self._features:
            raise WorkbenchError("The model has no output or inner feature in floats to learn from.")
        self._wanted = {*self._features, *(name for each in self._outputs for name in each[:2])}

    def __call__(self, feeds: Feeds, live: bool) -> Tensor:
        with torch.no_grad():
            theirs = self._teacher(feeds, self._wanted)
        own, terms = self._student(feeds, self._wanted, live), []
        for ours, taught, are_scores in self._outputs:
            got, wanted = own[ours].float(), theirs[taught].float()
            if are_scores:
                got, wanted = (x.flatten(1) if x.shape[-1] == 1 else x.reshape(-1, x.shape[-1]) for x in (got, wanted))
                got, wanted = (x - x.mean(1, keepdim=True) for x in (got, wanted))
                # Of scores that lie far apart, only the top one would count.
                spread = (wanted.square().mean().sqrt() / _TEMPERATURE).clamp(min=1)
                terms.append(_divergence(got / spread, wanted / spread))
            terms.append(_OUTPUTS * _error(got, wanted))
        terms += [_FEATURES / len(self._features) * _error(own[name], theirs[name]) for name in self._features]
        return torch.stack(terms).sum()


def _divergence(scores: Tensor, taught: Tensor) -> Tensor:
    own, theirs = ((each / _TEMPERATURE).log_softmax(1) for each in (scores, taught))
    return _TEMPERATURE**2 * functional.kl_div(own, theirs, reduction="batchmean", log_target=True)


def _error(got: Tensor, wanted: Tensor) -> Tensor:
    """Squared, and relative."""
    wanted = wanted.float()
    return functional.mse_loss(got.float(), wanted) / wanted.square().mean().clamp(min=1e-20)
