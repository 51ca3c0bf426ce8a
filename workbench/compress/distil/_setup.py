"""Where PyTorch trains, in which floats, and whether it computes what the graph says."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from workbench._drift import drift_of
from workbench._errors import WorkbenchError
from workbench.compress.distil._network import Feeds, Network, to_numpy
from workbench.compress.distil._schedule import joined
from workbench.graph._model import Model
from workbench.graph._nodes import is_op
from workbench.graph._session import open_session
from workbench.runtime._examples import shapes_of

_LEAST_GAIN, _MOST_CHANGE = 1.1, 0.1
_FEWEST_WEIGHTS = 10**5  # a smaller model's steps are all overhead, and chance would decide


def device_named(name: str | None) -> torch.device:
    try:
        return torch.zeros(1, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise WorkbenchError(f"PyTorch cannot use the device {name!r}: {str(error).splitlines()[0]}") from error


def suits_bfloat16(loss: Callable[[], Tensor], network: Network) -> bool:
    """Whether a step is faster in it here, with much the same loss."""
    from llvmlite.binding import get_host_cpu_features

    def timed(half: bool) -> tuple[float, float]:
        start = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, half):
            amount = loss()
        amount.backward()
        return amount.item(), time.perf_counter() - start

    device = network.device
    if sum(each.numel() for each in network.tensors.values()) < _FEWEST_WEIGHTS:
        return False
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False) and _is_close(timed(True)[0], timed(False)[0])
    if device.type != "cpu" or not get_host_cpu_features().get("avx512bf16"):
        return False
    try:
        (full, slow), (half, fast) = np.min([[timed(False), timed(True)] for _ in range(3)], axis=0)
    except WorkbenchError:  # an operator lacks it, or else the first step will say what is wrong
        return False
    return _is_close(half, full) and slow > _LEAST_GAIN * fast


def _is_close(half: float, full: float) -> bool:
    """The rounding must be small beside the error that there is to mend."""
    return abs(half - full) <= _MOST_CHANGE * full


@torch.no_grad()
def runs_together(network: Network, samples: Sequence[Feeds], copies: int = 1) -> bool:
    """Whether the network takes these two as one batch. `copies` of one fill the batch that the graph declares.

    A graph that PyTorch took for something else would train well, and then answer wrongly, so that is an error.
    """
    samples = samples if shapes_of(samples[0]) == shapes_of(samples[1]) else [samples[0]] * 2
    session = open_session(Model(network.model, "retrained"), optimized=False)
    expected = [session.run(joined([dict(each)] * copies) if copies > 1 else each) for each in samples]
    expected = [{name: x[: len(x) // copies] if copies > 1 else x for name, x in each.items()} for each in expected]
    # One step of a rounding can set off others.
    most = 0.25 if any(is_op(node, "QuantizeLinear") for node in network.model.graph) else 0.02

    def differing(feeds: Feeds, wanted: Feeds) -> list[str]:
        got = network(feeds, network.outputs)
        floats = [name for name, x in wanted.items() if x.dtype.kind == "f"]
        return [name for name in floats if (drift_of([(to_numpy(got[name]), wanted[name])]) or 0) > most]

    for name, x in expected[0].items():
        if x.dtype.kind == "f" and not np.isfinite(x).all():
            raise WorkbenchError(f"The model's '{name}' holds NaN or infinity on the first samples.")
    if wrong := differing(samples[0], expected[0]):
        raise WorkbenchError(
            f"PyTorch and ONNX Runtime disagree on '{wrong[0]}', so it cannot be retrained. "
            "Use wb.prune with calibration=."
        )
    try:
        return not differing(joined([*map(dict, samples)]), joined(expected))
    except (WorkbenchError, ValueError):
        return False
