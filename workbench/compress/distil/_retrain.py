"""`retrain`. PyTorch is loaded only once the arguments have been checked."""

from __future__ import annotations

import contextlib
import importlib.util
import math
import numbers
import time
from collections.abc import Iterable
from dataclasses import asdict, replace

from workbench._dataset import Dataset
from workbench._errors import (
    WorkbenchError,
    check_choice,
    check_choices,
    check_count,
    check_positive,
    is_share,
    missing_extra,
)
from workbench._files import StrPath, as_path, check_destination
from workbench._progress import OutOfTime, time_limit
from workbench.compress._augment import AUGMENTATIONS
from workbench.compress._moved import MOST_SAMPLES, moved
from workbench.compress._pool import Pool
from workbench.compress._samples import Samples
from workbench.compress.distil._checkpoint import stored_batch
from workbench.compress.distil._identity import checkpoint_for
from workbench.compress.distil._schedule import GPU_BATCH, UNLABELLED_BATCH, UNLABELLED_RATE, UNLABELLED_WAYS, Schedule
from workbench.compress.prune._channels import Channels
from workbench.compress.prune._patterns import CHANNELS, UNSTRUCTURED, Pattern
from workbench.compress.prune._prunable import listed_layers
from workbench.compress.prune._pruning import SCOPES, Pruning, check_float32, prepared, put_bias
from workbench.compress.prune._reconstruct import Reconstruction
from workbench.compress.prune._regression import own_bias
from workbench.compress.prune._report import PruneReport
from workbench.compress.quantize._quantize import quantize
from workbench.graph._model import Model, Result, check_model
from workbench.graph._nodes import operand
from workbench.passes._editor import Editor
from workbench.passes._purposes import REFITTING
from workbench.passes._registry import Options
from workbench.runtime._feeds import Feeds

_STARTING, _ROUNDING, _MOST_ROUNDING = 0.5, 0.05, 60  # shares of the time, and seconds
FITTED_FROM, _QUANTISED_FROM = 400, 200  # samples


def retrain(
    model: Model,
    data: Iterable[Feeds],
    sparsity: float | None = None,
    *,
    pattern: str = UNSTRUCTURED,
    scope: str | None = None,
    layers: Iterable[str] | None = None,
    minutes: float | None = None,
    epochs: int | None = None,
    int8: bool = False,
    batch: int | None = None,
    learning_rate: float | None = None,
    distillation: float = 0.5,
    augment: Iterable[str] | None = None,
    checkpoint: StrPath | None = None,
    device: str | None = None,
    seed: int = 0,
    passes: Iterable[str] | None = None,
    disable: Iterable[str] | None = None,
    options: Options | None = None,
) -> Result[PruneReport]:
    """Prune a model gradually while it learns from its own dense self, in PyTorch. The result is optimised too.

    data:         feeds, or a dataset. Labels are not needed. Where it has them, they are learned too.
    sparsity, pattern, scope, layers: as for `prune`.
    minutes, epochs: it ends at whichever comes first. With neither, after 10 epochs.
    int8:         quantise the result, and take the last steps through its roundings.
    batch, learning_rate: by default 64 and 1e-3 with labels, and lower without.
    distillation: with labels, the share of the loss that comes from the dense model's scores.
    augment:      any of "shift", "mirror", "zoom" and "mix". By default the first with labels, and else the others.
    checkpoint:   a file that is written every minute, from which the same call resumes. By default it is in the
                  cache folder, until the run is done.
    device:       a PyTorch device. By default "cuda" if there is a GPU, and otherwise "cpu".
    passes, disable, options: the passes to run first, as for `optimize`.
    """
    began, shape, layers = time.monotonic(), Pattern.named(pattern), listed_layers(layers)
    check_model(model)
    labelled = data if isinstance(data, Dataset) and data.labels is not None else None
    scope = ("global" if labelled is None else "size") if scope is None else scope
    check_choice("scope", scope, (*SCOPES, "speed") if labelled is None else SCOPES)
    schedule = _schedule(labelled, shape.share(sparsity), minutes, epochs, batch, learning_rate, distillation, augment)
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise WorkbenchError(f"seed must be a whole number from 0 up, not {seed!r}.")
    schedule = replace(schedule, seed=int(seed))
    if path := None if checkpoint is None else as_path(checkpoint):
        check_destination(path)
    if importlib.util.find_spec("torch") is None:
        raise missing_extra("PyTorch", "train")
    from workbench.compress.distil._distil import Teacher, fixed_batch

    dense, ran = prepared(model, REFITTING.choose(passes, disable, options))
    seconds = 60 * (schedule.minutes or math.inf)
    pool = Pool(dense._ir.graph, data if labelled is None else _filled(labelled, fixed_batch(dense._ir)), "data")
    pruning, start, shown = None, None, pool if labelled is None else labelled
    if shape.name == CHANNELS:
        channels = Channels(dense, ran, Samples(dense._ir, pool[:FITTED_FROM]), layers)
        narrowed = channels.result(channels.settings_for(schedule.sparsity, scope), scope)
        editor, taught = Editor(narrowed.model.to_ir()), channels.whole
    else:
        check_float32(pruning := Pruning(dense, ran, layers, scope, shape))
        editor, taught = pruning.editor, pruning.copy.clone()
    teacher = Teacher(taught, shown, device)
    if batch is None and labelled is None:  # a run keeps the batch of the device that began it
        usual, begun = GPU_BATCH if teacher.is_on_gpu else UNLABELLED_BATCH, path and stored_batch(path)
        schedule = replace(schedule, batch=begun if begun in (UNLABELLED_BATCH, GPU_BATCH) else usual)
    names = [target.layer.name for target in pruning.targets] if pruning else layers
    kept = checkpoint_for(
        path, taught.graph, shown, {"layers": names, "pattern": pattern, "scope": scope, **asdict(schedule)}
    )
    if pruning and labelled is None:
        _give_biases(pruning)
        if schedule.sparsity and not kept.is_begun():
            # It takes every weight that is to go: a short run cannot mend what its own pruning would break.
            with contextlib.suppress(OutOfTime), time_limit(_STARTING * seconds):
                reconstruction = Reconstruction(dense, ran, pool[:FITTED_FROM], layers, scope, shape)
                start = reconstruction.prune(schedule.sparsity).model
    rounding = min(_ROUNDING * seconds, _MOST_ROUNDING) if int8 else 0
    trained = teacher.train(editor, schedule, began + seconds - 2 * rounding, pruning, start, kept)
    feeds = list(pool[:MOST_SAMPLES])
    result = (
        pruning.result("retraining", feeds) if pruning else Result(Model(editor.model, model._label), narrowed.report)
    )
    final, views = result.model, trained.views
    if int8:
        rounding = min(rounding, _ROUNDING * (time.monotonic() - began)) if math.isinf(seconds) else rounding
        final, more = teacher.with_rounding(
            quantize(final, calibration=pool[:_QUANTISED_FROM]).model, schedule, rounding
        )
        views += more.views
    report = replace(result.report, method="retraining", samples=len(shown), offered=len(shown))
    report = replace(
        report, losses=trained.losses, views=views, **moved(dense, final, feeds) if int8 or not pruning else {}
    )
    kept.finish()
    return Result(final, report)


def _schedule(
    labelled: Dataset | None,
    share: float,
    minutes: float | None,
    epochs: int | None,
    batch: int | None,
    rate: float | None,
    distillation: float,
    augment: Iterable[str] | None,
) -> Schedule:
    usual = (UNLABELLED_BATCH, UNLABELLED_RATE, UNLABELLED_WAYS) if labelled is None else (64, 1e-3, ["shift"])
    minutes = None if minutes is None else check_positive("minutes", minutes)
    epochs = (None if minutes else 10) if epochs is None else check_count("epochs", epochs, 10**5)
    batch = usual[0] if batch is None else check_count("batch", batch)
    ways = check_choices("augmentation", usual[2] if augment is None else augment, AUGMENTATIONS)
    if not is_share(distillation):
        raise WorkbenchError(f"distillation is a share from 0 to 1, not {distillation!r}.")
    if labelled is not None and (batch := min(batch, len(labelled))) < 2:
        raise WorkbenchError("Retraining with labels needs batches of at least two pictures.")
    if labelled is not None and "mix" in ways:
        raise WorkbenchError("A mixed picture has no one label, so 'mix' is for data without labels.")
    rate = usual[1] if rate is None else check_positive("learning_rate", rate)
    return Schedule(share, epochs, batch, rate, float(distillation), ways, 0, minutes)


def _filled(data: Dataset, batch: int) -> Dataset:
    """With copies of each picture, for a model that has a fixed batch."""
    return Dataset(data.pictures, None, (), lambda pictures: data._to_feed(pictures.repeat(batch, 0)))


def _give_biases(pruning: Pruning) -> None:
    """Reconstruction fits one wherever it can."""
    for layer in (target.layer for target in pruning.targets):
        if operand(layer.node, 2) is None and (zeros := own_bias(layer)) is not None:
            put_bias(pruning.editor, layer.node, zeros)
