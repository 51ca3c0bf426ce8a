"""The loop of training: for so many steps or so long, with checkpoints."""

from __future__ import annotations

import math
import os
import time

import numpy as np
import torch
from torch import Tensor

from workbench._arithmetic import ceil_div
from workbench._dataset import Dataset
from workbench._errors import WorkbenchError
from workbench._progress import progress
from workbench.compress.distil._checkpoint import Checkpoint
from workbench.compress.distil._lessons import Imitation, labelled_loss
from workbench.compress.distil._masks import Masks
from workbench.compress.distil._network import Feeds, Network, Tensors, to_numpy
from workbench.compress.distil._schedule import Schedule, Views, rows_in
from workbench.compress.distil._setup import suits_bfloat16
from workbench.compress.prune._pruning import Pruning

_WARM, _PARTS = 0.03, 10  # the share of the run at which the rate peaks, and the mean losses that a timed run reports
_DECAY = 0.02  # with labels
_VECTOR_RATE, _LARGEST_LOSS = 5, 4  # without
_LEAST_LIVE = 32  # views in a step. With fewer, the noise of their statistics does more harm than a short run mends
_NORM_SAMPLES, _FROZEN_NORM_SAMPLES, _SAVE_SECONDS = 512, 32, 60
_VIEW_THREADS = 6  # a GPU learns from pictures several times as fast as one core augments them


class Trainer:
    def __init__(
        self, student: Network, teacher: Network, views: Views, schedule: Schedule, pruning: Pruning | None = None
    ) -> None:
        self._student, self._teacher, self._views, self._schedule = student, teacher, views, schedule
        self._labelled = isinstance(views.data, Dataset)
        self._steps = schedule.epochs * views.steps_an_epoch if schedule.epochs else math.inf
        self._live = self._labelled or (views.together and views.each_step >= _LEAST_LIVE)
        count = ceil_div(_NORM_SAMPLES if self._live else _FROZEN_NORM_SAMPLES, views.each_step)
        student.add_norms(feeds for step in range(min(views.steps_an_epoch, count)) for feeds in views.plain(step))
        self._masks = pruning and Masks(student, pruning, schedule.sparsity, regrows=not self._labelled)
        self._prepare_optimiser()
        self._losses = torch.zeros(_PARTS if schedule.minutes else schedule.epochs or 0)
        self._counts = torch.zeros_like(self._losses)
        self._spent, self._seconds, self._is_half = torch.zeros(()), torch.zeros(()), torch.tensor(False)
        self.steps_done = 0
        if not self._labelled:
            self._imitation = Imitation(student, teacher, first := next(views(0)))
            self._is_half.fill_(suits_bfloat16(lambda: self._imitation(first, False), student))

    def run(self, seconds: float, checkpoint: Checkpoint | None = None) -> list[float]:
        """Gives the mean loss of each epoch, or of each tenth. A resumed run has the `seconds` that it had."""
        self._seconds.fill_(max(seconds, 1e-3))
        if stored := checkpoint and checkpoint.read(self._arrays()):
            self.steps_done, arrays = stored
            with torch.no_grad():
                for name, tensor in self._state().items():
                    tensor.copy_(torch.from_numpy(arrays[name]))
        saved = time.monotonic()
        self._began = saved - self._spent.item()
        style = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
        threads = 0 if self._student.device.type == "cpu" else min(os.cpu_count() or 1, _VIEW_THREADS)
        self._coming = self._views.ahead(self.steps_done, threads)
        try:
            with progress("Retraining", initial=int(1000 * self._done()), total=1000, bar_format=style) as bar:
                while self._done() < 1:
                    notes = {"loss": f"{self._step(self.steps_done):.3f}", "views": f"{self.views_seen:,}"}
                    notes |= {"zeros": f"{self._masks.share_at(self._done()):.0%}"} if self._masks else {}
                    bar.note = ", ".join(f"{name}={value}" for name, value in notes.items())
                    bar.update(int(1000 * self._done()) - bar.n)
                    is_due = self._labelled and self.steps_done % self._views.steps_an_epoch == 0
                    if checkpoint and (is_due or self._done() == 1 or time.monotonic() - saved > _SAVE_SECONDS):
                        checkpoint.write(self.steps_done, self._arrays())
                        saved = time.monotonic()
        except KeyboardInterrupt as interruption:
            if checkpoint and os.path.exists(checkpoint.path):
                interruption.add_note(f"The same call resumes from '{checkpoint.path}'.")
            raise
        finally:
            self._coming.close()
        if not self._schedule.minutes:
            return (self._losses / self._views.steps_an_epoch).tolist()
        return (self._losses / self._counts)[self._counts > 0].tolist()

    @property
    def views_seen(self) -> int:
        return self.steps_done * self._views.each_step

    def _done(self) -> float:
        """As a share of the run."""
        return min(max(self.steps_done / self._steps, self._spent.item() / self._seconds.item()), 1)

    def _prepare_optimiser(self) -> None:
        self._parameters, alike = self._student.parameters(), dict[tuple[float, float], list[Tensor]]()
        if not self._parameters:
            raise WorkbenchError("The model has no weight or bias in float32 to learn.")
        for name, tensor in self._parameters.items():
            own = (1.0 if self._labelled else _VECTOR_RATE), 0.0
            own = (self._student.rate_for(name), _DECAY * self._labelled) if tensor.ndim > 1 else own
            alike.setdefault(own, []).append(tensor.requires_grad_())
        groups = [{"params": each, "scale": scale, "weight_decay": decay} for (scale, decay), each in alike.items()]
        self._optimizer = torch.optim.AdamW(groups, fused=True)
        for tensor in self._parameters.values():
            moments = {key: torch.zeros_like(tensor) for key in ("exp_avg", "exp_avg_sq")}
            self._optimizer.state[tensor] = {"step": torch.zeros((), device=tensor.device), **moments}
        # Zeros that a layer had stay, whether or not it is pruned further.
        regrowing = {*self._masks.weights} if self._masks and not self._labelled else ()
        matrices = (each for each in self._parameters.values() if each.ndim > 1 and each not in regrowing)
        self._had = [(each, each == 0) for each in matrices if (each == 0).any()]

    def _step(self, step: int) -> float:
        before, amount = self._done(), 0.0
        self._optimizer.zero_grad()
        for feeds in (batches := next(self._coming)):
            with torch.autocast(self._student.device.type, torch.bfloat16, bool(self._is_half)):
                loss = self._loss(feeds, step) * (rows_in(feeds) / sum(map(rows_in, batches)))
            if not math.isfinite(amount := amount + loss.item()):
                raise WorkbenchError(
                    f"The loss is {amount} at step {step + 1}. Lower learning_rate, and check the data."
                )
            loss.backward()
        self.steps_done += 1
        self._spent.fill_(time.monotonic() - self._began)
        at = (before + (after := self._done())) / 2
        rate = self._schedule.learning_rate * min(at / _WARM, (1 + math.cos(math.pi * at)) / 2)
        # Adam's steps do not shrink with the error either, and near the teacher they would be all noise.
        rate *= 1 if self._labelled else math.sqrt(min(max(amount, 0), _LARGEST_LOSS))
        for group in self._optimizer.param_groups:
            group["lr"] = rate * group["scale"]
        if self._masks:
            squares = [self._optimizer.state[weight]["exp_avg_sq"] for weight in self._masks.weights]
            self._masks.update(self._update, squares, before, after)
        else:
            self._update()
        part = int(at * len(self._losses)) if self._schedule.minutes else step // self._views.steps_an_epoch
        self._losses[part] += amount
        self._counts[part] += 1
        return amount

    @torch.no_grad()
    def _update(self) -> None:
        self._optimizer.step()
        for weight, gone in self._had:
            weight.masked_fill_(gone, 0)

    def _loss(self, feeds: Feeds, step: int) -> Tensor:
        if not self._labelled:
            return self._imitation(feeds, self._live)
        return labelled_loss(self._student, self._teacher, feeds, self._views.labels(step), self._schedule.distillation)

    def _state(self) -> Tensors:
        state = {f"value/{name}": tensor for name, tensor in (self._parameters | self._student.statistics()).items()}
        for name, tensor in self._parameters.items():
            state |= {f"{key}/{name}": moment for key, moment in self._optimizer.state[tensor].items()}
        state |= (self._masks.state() if self._masks else {}) | {"losses": self._losses}
        state |= (
            {"spent": self._spent, "seconds": self._seconds, "counts": self._counts} if self._schedule.minutes else {}
        )
        return state | ({} if self._labelled else {"bfloat16": self._is_half})

    def _arrays(self) -> dict[str, np.ndarray]:
        return {name: to_numpy(tensor) for name, tensor in self._state().items()}
