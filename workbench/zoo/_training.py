"""The training loop behind the bundled model."""

from __future__ import annotations

import functools
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch

from workbench._errors import WorkbenchError
from workbench._files import write_files
from workbench._progress import progress
from workbench.zoo._fashion import preprocess


@dataclass(frozen=True)
class Schedule:
    epochs: int = 14
    batch: int = 64
    learning_rate: float = 3e-3
    weight_decay: float = 0.05
    seed: int = 0


def train(
    network: torch.nn.Module, pictures: np.ndarray, labels: np.ndarray, schedule: Schedule, checkpoint: Path
) -> None:
    """AdamW on a one-cycle schedule. Each epoch is saved to `checkpoint`, and a second call resumes from there."""
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]  # typed from 2.14
    groups = [
        {"params": [p for p in network.parameters() if p.ndim > 1], "weight_decay": schedule.weight_decay},
        {"params": [p for p in network.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)
    steps = len(pictures) // schedule.batch
    cycle = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, schedule.learning_rate, total_steps=schedule.epochs * steps, pct_start=0.15
    )

    finished = 0
    if checkpoint.exists():
        state = torch.load(checkpoint, weights_only=True)
        if state["schedule"] != asdict(schedule):
            raise WorkbenchError(f"'{checkpoint}' was made with {state['schedule']}. Use those, or remove the file.")
        network.load_state_dict(state["network"])
        optimizer.load_state_dict(state["optimizer"])
        cycle.load_state_dict(state["cycle"])
        finished = state["finished"]

    network.train()
    for epoch in range(finished, schedule.epochs):
        # Seeding each epoch makes a resumed run equal to an unbroken one.
        rng = np.random.default_rng([schedule.seed, epoch])
        torch.manual_seed(int(rng.integers(2**31)))
        batches = rng.permutation(len(pictures))[: steps * schedule.batch].reshape(steps, -1)
        bar = progress(f"Epoch {epoch + 1}/{schedule.epochs}", batches)
        for batch in bar:
            logits = network(_as_input(_augment(pictures[batch], rng)))
            loss = torch.nn.functional.cross_entropy(logits, torch.tensor(labels[batch]).long(), label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            cycle.step()
            bar.note = f"loss={loss.item():.3f}"

        state = {"network": network.state_dict(), "optimizer": optimizer.state_dict(), "cycle": cycle.state_dict()}
        state |= {"schedule": asdict(schedule), "finished": epoch + 1}
        write_files({checkpoint: functools.partial(torch.save, state)})
    network.eval()


def _augment(pictures: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Shift by up to two pixels, and mirror half of the pictures."""
    side = pictures.shape[-1]
    padded = np.pad(pictures, ((0, 0), (2, 2), (2, 2)))
    corners = rng.integers(5, size=(len(pictures), 2))
    shifted = np.stack([p[y : y + side, x : x + side] for p, (y, x) in zip(padded, corners, strict=True)])
    return np.where(rng.random((len(pictures), 1, 1)) < 0.5, shifted[:, :, ::-1], shifted)


def _as_input(pictures: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(preprocess(pictures)).contiguous(memory_format=torch.channels_last)
