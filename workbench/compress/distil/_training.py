"""Gradual pruning (Zhu and Gupta, 2017), while the network learns from the labels and from its own dense self."""

from __future__ import annotations

import math
import os
import time
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from workbench._arithmetic import ceil_div
from workbench._dataset import Dataset, labels_of
from workbench._errors import WorkbenchError
from workbench._progress import progress
from workbench.compress._augment import augmented
from workbench.compress.distil._checkpoint import Checkpoint
from workbench.compress.distil._network import TYPICAL, Feeds, Network, to_numpy
from workbench.compress.prune._patterns import as_rows, from_rows
from workbench.compress.prune._pruning import Pruning

_WARM, _PRUNED = 0.03, 0.5  # shares of the run: when the rate peaks, and when the last weight goes
_MASKS = 100  # times that the masks are chosen
_TEMPERATURE, _SMOOTHING, _DECAY = 2.0, 0.1, 0.02
_NORM_SAMPLES, _SAVE_SECONDS = 512, 60


@dataclass(frozen=True)
class Schedule:
    sparsity: float
    epochs: int
    batch: int
    learning_rate: float
    distillation: float
    augment: list[str]
    seed: int


class Trainer:
    def __init__(self, pruning: Pruning, data: Dataset, schedule: Schedule, device: torch.device) -> None:
        self._pruning, self._data, self._schedule, self._device = pruning, data, schedule, device
        self._each_epoch = len(data) // schedule.batch
        self._steps = schedule.epochs * self._each_epoch
        self.teacher, self.student = Network(pruning.copy, device), Network(pruning.copy, device)
        self._losses = torch.zeros(schedule.epochs, device=device)

    def run(self, checkpoint: Checkpoint) -> list[float]:
        """Gives each epoch's mean loss."""
        self._prepare()
        done, saved = 0, time.monotonic()
        if stored := checkpoint.read(self._arrays()):
            done, arrays = stored
            with torch.no_grad():
                for name, tensor in self._state().items():
                    tensor.copy_(torch.from_numpy(arrays[name]))
        bar = progress("Retraining", range(done, self._steps), initial=done, total=self._steps, unit=" steps")
        try:
            for step in bar:
                loss, zeros = self._step(step), self._ramp(step) * self._schedule.sparsity
                bar.set_postfix(loss=f"{loss:.3f}", zeros=f"{zeros:.0%}", refresh=False)
                if time.monotonic() - saved > _SAVE_SECONDS or (step + 1) % self._each_epoch == 0:
                    checkpoint.write(step + 1, self._arrays())
                    saved = time.monotonic()
        except KeyboardInterrupt as interruption:
            if os.path.exists(checkpoint.path):
                interruption.add_note(f"The same call resumes from '{checkpoint.path}'.")
            raise
        return (self._losses / self._each_epoch).tolist()

    def _prepare(self) -> None:
        count = min(self._each_epoch, ceil_div(_NORM_SAMPLES, self._schedule.batch))
        self.student.add_norms(self._data._batch(self._indices(step)) for step in range(count))
        self._parameters, alike = self.student.parameters(), dict[tuple[float, float], list[Tensor]]()
        for tensor in self._parameters.values():
            # Adam's steps do not shrink with a weight, so a small one that nothing normalises needs a lower rate.
            scale = min(1.0, round(tensor.square().mean().sqrt().item() / TYPICAL, 2))
            alike.setdefault((scale, _DECAY) if tensor.ndim > 1 else (1.0, 0.0), []).append(tensor.requires_grad_())
        groups = [{"params": each, "scale": scale, "weight_decay": decay} for (scale, decay), each in alike.items()]
        self._optimizer = torch.optim.AdamW(groups, fused=True)
        for tensor in self._parameters.values():
            moments = {key: torch.zeros_like(tensor) for key in ("exp_avg", "exp_avg_sq")}
            self._optimizer.state[tensor] = {"step": torch.zeros((), device=self._device), **moments}
        self._weights = [self.student.tensors[target.value] for target in self._pruning.targets]
        self._gone = [torch.zeros_like(weight, dtype=torch.bool) for weight in self._weights]
        # Zeros that a layer had stay, whether or not it is pruned further.
        self._had = [(t, t == 0) for t in self._parameters.values() if t.ndim > 1 and (t == 0).any()]

    def _step(self, step: int) -> float:
        schedule, indices = self._schedule, self._indices(step)
        rng = np.random.default_rng([schedule.seed, 1, step])  # so a resumed run equals an unbroken one
        feeds = {name: augmented(array, schedule.augment, rng) for name, array in self._data._batch(indices).items()}
        loss = self._loss(feeds, torch.tensor(labels_of(self._data)[indices], dtype=torch.int64, device=self._device))
        if not math.isfinite(amount := loss.item()):
            raise WorkbenchError(f"The loss is {amount} at step {step + 1}. Lower learning_rate, and check the data.")
        self._optimizer.zero_grad()
        loss.backward()
        at = (step + 0.5) / self._steps
        rate = schedule.learning_rate * min(at / _WARM, (1 + math.cos(math.pi * at)) / 2)
        for group in self._optimizer.param_groups:
            group["lr"] = rate * group["scale"]
        self._optimizer.step()
        with torch.no_grad():
            self._mask()
            if self._ramp(step) != self._ramp(step - 1):
                self._choose_masks(self._ramp(step))
                self._mask()
        self._losses[step // self._each_epoch] += amount
        return amount

    def _loss(self, feeds: Feeds, labels: Tensor) -> Tensor:
        scores, share = self.student(feeds, training=True), self._schedule.distillation
        loss = (1 - share) * functional.cross_entropy(scores, labels, label_smoothing=_SMOOTHING)
        if not share:
            return loss
        own, dense = ((each / _TEMPERATURE).log_softmax(1) for each in (scores, self.teacher(feeds)))
        return loss + share * _TEMPERATURE**2 * functional.kl_div(own, dense, reduction="batchmean", log_target=True)

    def _indices(self, step: int) -> np.ndarray:
        epoch, place = divmod(step, self._each_epoch)
        order = np.random.default_rng([self._schedule.seed, 0, epoch]).permutation(len(self._data))
        return order[place * self._schedule.batch :][: self._schedule.batch]

    def _ramp(self, step: int) -> float:
        """How many of the zeros are there after this step. It rises fast at first, while there is slack."""
        along = min(1.0, math.floor(_MASKS * (step + 1) / math.ceil(_PRUNED * self._steps)) / _MASKS)
        return 1 - (1 - along) ** 3

    def _choose_masks(self, ramp: float) -> None:
        """A weight counts by its size times that of its gradient, which Adam keeps, and which no scaling changes."""
        targets, pattern, sparsity = self._pruning.targets, self._pruning.pattern, self._schedule.sparsity
        scores = [
            as_rows(to_numpy(w.abs() * (self._optimizer.state[w]["exp_avg_sq"].sqrt() + 1e-12)), t.layer.output_axis)
            for t, w in zip(targets, self._weights, strict=True)
        ]
        shares = [ramp * share for share in self._pruning.shares(sparsity)]
        if self._pruning.scope == "global":
            shares = pattern.global_shares(scores, ramp * sparsity)
        for target, gone, own, share in zip(targets, self._gone, scores, shares, strict=True):
            gone.copy_(torch.from_numpy(from_rows(pattern.zeros(own, share), gone.shape, target.layer.output_axis)))

    def _mask(self) -> None:
        for weight, gone in (*zip(self._weights, self._gone, strict=True), *self._had):
            weight.masked_fill_(gone, 0)

    def _state(self) -> dict[str, Tensor]:
        state = {f"value/{name}": tensor for name, tensor in (self._parameters | self.student.statistics()).items()}
        for name, tensor in self._parameters.items():
            state |= {f"{key}/{name}": moment for key, moment in self._optimizer.state[tensor].items()}
        masks = zip(self._pruning.targets, self._gone, strict=True)
        return state | {f"zeros/{target.layer.name}": gone for target, gone in masks} | {"losses": self._losses}

    def _arrays(self) -> dict[str, np.ndarray]:
        return {name: to_numpy(tensor) for name, tensor in self._state().items()}
