"""The models and the pictures that the figures are of."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from workbench import zoo
from workbench._dataset import Dataset, labels_of
from workbench._errors import WorkbenchError
from workbench._load import load
from workbench._sampling import spread
from workbench.compress._prune import prune
from workbench.graph._model import Model
from workbench.passes._pipeline import optimize
from workbench.runtime._feeds import Shapes
from workbench.zoo._hub import VIT
from workbench.zoo._models import FASHION_MODEL, SMALL_VIT, SPARSE_MODEL

MOBILENET, DECODER = "timm/mobilenetv2_100.ra_in1k", "HuggingFaceTB/SmolLM2-135M-Instruct"
_MOST_CALIBRATING, _MOST_SCORED = 60, 1000  # pictures


@dataclass(frozen=True)
class Subject:
    model: Model
    shapes: Shapes | None = None
    pictures: Dataset | None = None  # labelled
    calibration: Dataset | None = None
    is_bundled: bool = False
    offered: int | None = None  # pictures, where only some of them are scored

    @classmethod
    def bundled(cls, name: str) -> Subject:
        calibration = zoo.dataset("fashion-mnist", "calibration")[:_MOST_CALIBRATING]
        return cls(load(name), None, zoo.dataset("fashion-mnist"), calibration, is_bundled=True)

    @classmethod
    def of(cls, model: Model, shapes: Shapes | None, pictures: Dataset | None) -> Subject:
        """No picture both calibrates and is scored."""
        if pictures is None:
            return cls(model, shapes)
        if len(labels_of(pictures)) < 2:
            raise WorkbenchError("It takes at least two pictures: one to calibrate on, and one to score.")
        count, order = min(_MOST_CALIBRATING, len(pictures) // 2), spread(len(pictures))
        scored, calibration = pictures._part(order[count:][:_MOST_SCORED]), pictures._part(order[:count])
        return cls(model, shapes, scored, calibration, offered=len(pictures))

    @functools.cached_property
    def optimised(self) -> Model:
        return optimize(self.model).model

    @functools.cached_property
    def sparse(self) -> Model:
        return load(SPARSE_MODEL) if self.is_bundled else prune(self.optimised, 0.9, scope="layer").model


@dataclass(frozen=True)
class Subjects:
    """Each is loaded when a figure first needs it. The user's model stands for all, or with `full` for MobileNetV2."""

    full: bool = False
    source: str | None = None
    shapes: Shapes | None = None
    pictures_for: Callable[[str, Model], Dataset | None] = lambda *_: None  # from a model's source, and the model

    @functools.cached_property
    def convolutional(self) -> Subject:
        if (source := self.source or (MOBILENET if self.full else None)) is None:
            return Subject.bundled(FASHION_MODEL)
        return Subject.of(model := load(source), self.shapes, self.pictures_for(source, model))

    @functools.cached_property
    def transformer(self) -> Subject:
        if self.full:
            return Subject.of(model := load(VIT), None, self.pictures_for(VIT, model))
        return self.convolutional if self.source else Subject.bundled(SMALL_VIT)

    @functools.cached_property
    def heavy(self) -> Subject:
        """For memory. Ours have GPT-2's shape and random weights."""
        if self.source and not self.full:
            return self.convolutional
        return Subject(zoo.gpt2() if self.full else zoo.gpt2(6, 768, vocabulary=4000))
