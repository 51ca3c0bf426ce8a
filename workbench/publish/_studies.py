"""The measurements behind the figures. Each gives a record."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from workbench import measure, zoo
from workbench._dataset import Dataset
from workbench._errors import WorkbenchError
from workbench._load import load
from workbench.compress._prune import prune
from workbench.compress.quantize._quantize import quantize
from workbench.compress.search._accelerate import accelerate
from workbench.constants._sticks import PAGE_BYTES, Geometry
from workbench.graph._model import Model
from workbench.measure._record import Record
from workbench.measure._snapshots import plan_of, sticks_of, zeros_of
from workbench.passes._pipeline import optimize
from workbench.publish._subjects import DECODER, Subject, Subjects
from workbench.runtime._compile import compile, compile_without_constants
from workbench.runtime._examples import shapes_of, usual_shapes
from workbench.runtime._feeds import Feeds
from workbench.zoo._models import NARROW_MODEL

_PAGES, _WORDS = 6, 128


def pipelines(subjects: Subjects) -> Record:
    return measure.compare_pipelines(subjects.heavy.model, stickify=True)


def peers(subjects: Subjects) -> Record:
    return measure.compare_pipelines(subjects.heavy.model, peers=None, repeats=1 if subjects.full else 3)


def compiling(subjects: Subjects) -> Record:
    return measure.compare_compiling(subjects.convolutional.model, subjects.convolutional.shapes, repeats=3)


def sticks(subjects: Subjects) -> Record:
    """Of a weight that shows the idea: it has padding, and about as many pages as suit the figure."""
    model = subjects.convolutional.optimised
    weights = [each.shape for each in model.constants.values() if len(each.shape) > 1 and math.prod(each.shape) > 1]
    if not (matrices := [Geometry("2D", (shape[0], math.prod(shape[1:]))) for shape in weights]):
        raise WorkbenchError("The model has no weight matrix.")
    best = min(matrices, key=lambda each: (not each.padding, abs(each.nbytes // PAGE_BYTES - _PAGES)))
    return sticks_of(model._label, best.shape, "2D")


def plan(subjects: Subjects) -> Record:
    subject = subjects.convolutional
    return plan_of(compile_without_constants(subject.model, usual_shapes(subject.model._ir.graph, subject.shapes)))


def layouts(subjects: Subjects) -> Record:
    """Ours is first given the form that a converter from TensorFlow would give it."""
    subject = subjects.convolutional
    if subjects.source and not subjects.full:
        return measure.trace_layouts(subject.model, subject.shapes, layout="channels_last")
    lowered = optimize(subject.model, layout="channels_last", channels_last_inputs=True).model
    return measure.trace_layouts(optimize(lowered, passes=["standard-operators"]).model, layout="channels_last")


def zeros(subjects: Subjects) -> Record:
    return zeros_of(subjects.convolutional.sparse)


def sweep(subjects: Subjects) -> Record:
    subject = subjects.convolutional
    record = measure.sweep_sparsity(
        subject.optimised, shapes=subject.shapes, data=subject.pictures, seconds=2, scope="layer"
    )
    return _of_all(subject, record)


def layers(subjects: Subjects) -> Record:
    subject = subjects.convolutional
    return _of_all(subject, measure.benchmark(subject.sparse, subject.shapes, data=subject.pictures, seconds=5))


def tradeoff(subjects: Subjects) -> Record:
    subject = subjects.convolutional
    pictures, model = _labelled(subject), subject.model
    # Fashion-MNIST leaves far more slack than most tasks do.
    plain, refitted = ((0.6, 0.7, 0.85), (0.7, 0.9)) if subject.is_bundled else ((0.3, 0.5, 0.7), (0.5, 0.7))
    models: dict[str, Model | list[Model]] = {
        "Dense": model,
        "Magnitude": [prune(model, share, scope="global").model for share in plain],
        "Reconstruction": [prune(model, share, calibration=subject.calibration).model for share in refitted],
    }
    if subject.is_bundled:
        models |= {"Retraining": subject.sparse, "Dense, but narrower": load(NARROW_MODEL)}
    return _of_all(subject, measure.compare_models(models, pictures, seconds=8))


def rivals(subjects: Subjects) -> Record:
    """All that we can do without training, beside what the peers do."""
    subject = subjects.convolutional
    pictures, model, calibration = _labelled(subject), subject.model, subject.calibration
    models: dict[str, Model | list[Model]] = {
        "float32": model,
        "int8": quantize(model, calibration=calibration).model,
        "pruned": [prune(model, share).model for share in (0.3, 0.5, 0.8)],
        "pruned and refitted": [prune(model, share, calibration=calibration).model for share in (0.5, 0.7)],
    }
    return _of_all(subject, measure.compare_models(models, pictures, calibration=calibration, seconds=15))


def budget(subjects: Subjects) -> Record:
    """A short search, without distilling. It sees half of the pictures, and the others score what it found."""
    subject = subjects.convolutional
    pictures, calibration = _labelled(subject), list(subject.calibration or ())
    seen, unseen = pictures[::2], pictures[1::2]
    minutes, ways = 0.5 if subject.is_bundled else 3, ["int8", "channels"]
    result = accelerate(subject.model, [*calibration, *seen], accuracy_loss=0.02, minutes=minutes, ways=ways)
    return measure.frontier(result, calibration, unseen, seconds=5)


def schedules(subjects: Subjects) -> Record:
    """Of the slowest kernel that has a tile."""
    subject = subjects.convolutional
    feeds = measure.example_feeds(subject.model, subject.shapes)
    function = compile(subject.model, shapes_of(feeds))
    if not (tiled := [kernel for kernel in function.kernels.measure(feeds) if kernel.schedule.tile]):
        raise WorkbenchError("The model has no convolution or matrix product on our kernels.")
    return measure.compare_schedules(function, max(tiled, key=lambda kernel: kernel.ms or 0).name, feeds)


def decoding(_: Subjects) -> Record:
    """Some passages of Python's language reference calibrate, and others are scored."""
    from pydoc_data.topics import topics

    def passages(*names: str) -> list[Feeds]:
        words = " ".join(topics[name] for name in names).split()
        texts = [" ".join(words[at : at + _WORDS]) for at in range(0, len(words) - _WORDS, _WORDS)]
        return list(zoo.texts(model, texts))

    model = load(f"hf://{DECODER}")
    calibration, functions = passages("types", "calls")[:16], {"float32": compile(model)}
    for width in ("int8", "int4"):
        functions[width] = compile(quantize(model, weights=width, calibration=calibration).model)
    return measure.decoding(functions, passages("execmodel", "objects")[:8])


def bits(subjects: Subjects) -> Record:
    subject = subjects.transformer
    pictures, models = _labelled(subject), {"float32": subject.model}
    forms = {"int8": ("int8", "int8"), "int4 weights": ("int4", "int8"), "int4 throughout": ("int4", "int4")}
    for name, (weights, activations) in forms.items():
        options: dict[str, Any] = {"weights": weights, "activations": activations, "scales": "channel"}
        result = quantize(subject.model, calibration=subject.calibration, **options)
        models[name] = result.model
    return _of_all(subject, measure.compare_models(models, pictures, seconds=5))


def _of_all(subject: Subject, record: Record) -> Record:
    """With how many pictures the scored ones were chosen from."""
    return replace(
        record, settings=record.settings | ({"pictures_offered": subject.offered} if subject.offered else {})
    )


def _labelled(subject: Subject) -> Dataset:
    if subject.pictures is None:
        raise WorkbenchError("It needs labelled pictures. Give them with --pictures.")
    return subject.pictures
