"""`retrain`. PyTorch is loaded only once the arguments have been checked."""

from __future__ import annotations

import hashlib
import importlib.util
import itertools
import math
import numbers
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from workbench._dataset import Dataset, check_scores, labels_of
from workbench._errors import WorkbenchError, check_choice, check_choices, check_count, is_share, missing_extra
from workbench._files import StrPath, as_path, check_destination
from workbench._progress import progress
from workbench._sampling import spread
from workbench.compress._augment import AUGMENTATIONS
from workbench.compress._moved import MOST_SAMPLES
from workbench.compress.distil._checkpoint import CachedCheckpoint, Checkpoint
from workbench.compress.prune._patterns import UNSTRUCTURED, Pattern, as_rows
from workbench.compress.prune._pruning import SCOPES, Pruning, check_float32, prepared, put_bias
from workbench.compress.prune._report import PruneReport
from workbench.graph._model import Model, Result, check_model
from workbench.graph._nodes import attributes, held_by, name_of, static_shape
from workbench.graph._session import open_session
from workbench.passes._purposes import REFITTING
from workbench.passes._registry import Options

if TYPE_CHECKING:
    import torch

    from workbench.compress.distil._network import Network


def retrain(
    model: Model,
    data: Dataset,
    sparsity: float | None = None,
    *,
    pattern: str = UNSTRUCTURED,
    scope: str = "size",
    layers: Iterable[str] | None = None,
    epochs: int = 10,
    batch: int = 64,
    learning_rate: float = 1e-3,
    distillation: float = 0.5,
    augment: Iterable[str] = ("shift",),
    checkpoint: StrPath | None = None,
    device: str | None = None,
    seed: int = 0,
    passes: Iterable[str] | None = None,
    disable: Iterable[str] | None = None,
    options: Options | None = None,
) -> Result[PruneReport]:
    """Prune a classifier gradually while it trains on labelled pictures, in PyTorch. The result is optimised too.

    sparsity, pattern, scope, layers: as for `prune`.
    passes, disable, options: the passes to run first, as for `optimize`.
    distillation: the share of the loss that comes from matching the dense model's scores, and not the labels.
    augment:      any of "shift", "mirror" and "zoom".
    checkpoint:   a file that is written every minute, from which the same call resumes. By default it is in the
                  cache folder, until the run is done.
    device:       a PyTorch device. By default "cuda" if there is a GPU, and otherwise "cpu".
    """
    check_model(model)
    check_choice("scope", scope, SCOPES)
    labels_of(data)
    shape = Pattern.named(pattern)
    share, ways = shape.share(sparsity), check_choices("augmentation", augment, AUGMENTATIONS)
    epochs, batch = check_count("epochs", epochs, 10**5), min(check_count("batch", batch), len(data))
    if batch < 2:
        raise WorkbenchError("Retraining needs batches of at least two pictures.")
    if not isinstance(learning_rate, numbers.Real) or not 0 < learning_rate < math.inf:
        raise WorkbenchError(f"learning_rate must be a positive number, not {learning_rate!r}.")
    if not is_share(distillation):
        raise WorkbenchError(f"distillation is a share from 0 to 1, not {distillation!r}.")
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise WorkbenchError(f"seed must be a whole number from 0 up, not {seed!r}.")
    if path := None if checkpoint is None else as_path(checkpoint):
        check_destination(path)
    if importlib.util.find_spec("torch") is None:
        raise missing_extra("PyTorch", "train")
    from workbench.compress.distil._training import Schedule, Trainer

    pruning = Pruning(*prepared(model, REFITTING.choose(passes, disable, options)), layers, scope, shape)
    check_float32(pruning)
    schedule = Schedule(share, epochs, batch, float(learning_rate), float(distillation), ways, int(seed))
    trainer = Trainer(pruning, data, schedule, _device(device))
    _check_translation(model, pruning.copy, trainer.teacher, data)
    same_data = _data_checksums(data)
    settings = {"model": _model_checksum(pruning.copy.graph), "data": same_data[0]}
    run = settings | {"layers": [target.layer.name for target in pruning.targets], "pattern": pattern, "scope": scope}
    run |= asdict(schedule)
    kept = Checkpoint(path, run, same_data) if path else CachedCheckpoint(_run_digest(run, data), run)
    losses = trainer.run(kept)
    _take_weights(trainer.student, pruning)
    feeds = [data._batch([int(index)] * _batch_size(pruning.copy)) for index in spread(len(data))[:MOST_SAMPLES]]
    result = pruning.result("retraining", feeds, samples=len(data), offered=len(data), losses=tuple(losses))
    kept.finish()
    return result


def _device(name: str | None) -> torch.device:
    import torch

    try:
        return torch.zeros(1, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise WorkbenchError(f"PyTorch cannot use the device {name!r}: {str(error).splitlines()[0]}") from error


def _batch_size(model: ir.Model) -> int:
    """To run one picture, a fixed batch is filled with copies."""
    return (static_shape(model.graph.inputs[0]) or [1])[0]


def _check_translation(model: Model, graph: ir.Model, network: Network, data: Dataset) -> None:
    """A graph that PyTorch took for something else would train well, and then answer wrongly."""
    session, output = open_session(model, optimized=False), graph.graph.outputs[0]
    count = _batch_size(graph)
    expected = [session.run(data._batch([index] * count))[name_of(output)] for index in (0, 1)]
    check_scores(name_of(output), np.size(expected[0]) // count, data)
    scores = network(data._batch([0, 1]))
    got = (scores.softmax(1) if network.drops_softmax else scores).cpu().numpy()
    wanted = np.stack([each.reshape(count, -1)[0] for each in expected])
    if not np.isfinite(wanted).all():
        raise WorkbenchError(f"The model's '{output.name}' holds NaN or infinity on the first pictures.")
    if got.shape != wanted.shape or not np.abs(got - wanted).max() <= 0.02 * np.abs(wanted).max():
        raise WorkbenchError(
            f"PyTorch and ONNX Runtime disagree on '{output.name}' for a batch of two, so it cannot be retrained. "
            "Export the model with a symbolic batch, or use wb.prune with calibration=."
        )


def _model_checksum(graph: ir.Graph) -> int:
    wiring = [(node.op_type, [v and v.name for v in node.inputs], sorted(attributes(node).items())) for node in graph]
    constants = (recipe.evaluate() for node in graph for value in node.inputs if value and (recipe := held_by(value)))
    return _checksum(itertools.chain([np.frombuffer(repr(wiring).encode(), np.uint8)], constants))


def _data_checksums(data: Dataset) -> list[int]:
    """Of the labels, and the rounded sums of a few pictures. Another machine or release may resize a little
    otherwise, so after that of these very sums come those of the sums nearby."""
    pictures = data._batch(np.linspace(0, len(data) - 1, 4).astype(int)).values()
    totals = [total for batch in pictures for total in np.abs(batch).reshape(4, -1).sum(1, np.float64)]
    near = [dict.fromkeys(f"{total * (1 + off / 1000):.3g}" for off in (0, -1, 1, -2, 2)) for total in totals]
    labels = _checksum([labels_of(data).astype(np.int64)])
    return [zlib.crc32(" ".join(sizes).encode(), labels) for sizes in itertools.product(*near)]


def _run_digest(settings: Mapping[str, Any], data: Dataset) -> str:
    """Nobody asked for this run to be resumed, so it has to be the same in every picture."""
    digest = hashlib.sha256(repr(settings).encode())
    for batch in data._batch(np.linspace(0, len(data) - 1, 16).astype(int)).values():  # for the preprocessing
        digest.update(batch.tobytes())
    for picture in progress("Checking pictures", data.pictures):
        try:
            digest.update(picture.read_bytes() if isinstance(picture, Path) else np.asarray(picture).tobytes())
        except OSError as error:
            raise WorkbenchError(f"Cannot read the picture '{picture}': {error.strerror}.") from error
    return digest.hexdigest()[:32]


def _checksum(arrays: Iterable[np.ndarray]) -> int:
    total = 0
    for array in arrays:
        total = zlib.crc32(np.ascontiguousarray(array).tobytes(), total)
    return total


def _take_weights(network: Network, pruning: Pruning) -> None:
    learned, biases = network.folded()
    for target in pruning.targets:
        pruning.put(target, as_rows(learned.pop(target.value), target.layer.output_axis))
    for value, array in learned.items():
        pruning.editor.swap_constant(value, list(value.uses()), ir.Tensor(array))
    for node, bias in biases.items():
        put_bias(pruning.editor, node, bias)
