"""The samples of the methods that run the model."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import onnx_ir as ir

from workbench._dataset import Feed
from workbench._errors import WorkbenchError
from workbench._onnxruntime import Session
from workbench._sampling import Sample, sample, so_many_of
from workbench.compress._augment import augmented, is_pictures
from workbench.graph._model import Model
from workbench.graph._session import open_session
from workbench.runtime._feeds import Feeds, copy_feeds

THREADS = min(os.cpu_count() or 1, 8)  # to run them on
_MOST_BYTES = 2**29  # of samples. Where there are more, they are chosen from all over
_VIEWS, _VIEWS_EACH = 1000, 5  # of pictures, at most


def finite(x: np.ndarray) -> np.ndarray:
    """With zeros for NaN and infinity. A model may compute those where a mask hides them, as for padded tokens."""
    return x if np.isfinite(x).all() else np.nan_to_num(x, posinf=0, neginf=0)


class Samples:
    """Calibration feeds. Where they are few and are pictures, zoomed and mirrored `views` of them follow.

    The first few that were `given`, however many, are from all over the data.
    """

    def __init__(self, model: ir.Model, calibration: Iterable[Feeds], views: bool = True) -> None:
        _check_iterable(calibration)
        session = functools.cache(lambda: open_session(Model(model, "calibrated"), optimized=False))
        self.given = sample(calibration, _MOST_BYTES, functools.partial(_usable, model.graph, session))
        if not self.given:
            raise WorkbenchError("calibration has no samples in it.")
        arrays, count = list(self.given[0].values()), len(self.given)
        batch = len(arrays[0]) if views and len(arrays) == 1 and is_pictures(arrays[0]) else None
        self._count = max(count, min(_VIEWS // batch, _VIEWS_EACH * count)) if batch else count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Feeds:
        ways, rng = ("mirror", "zoom") * (index >= len(self.given)), np.random.default_rng(index)
        return {name: augmented(array, ways, rng) for name, array in self.given[index % len(self.given)].items()}


def samples_used(used: int, offered: int) -> str:
    return f"{so_many_of(used, offered)} sample{'s' * (offered != 1)}"


def listed_samples(calibration: Iterable[Feeds] | None) -> Sample | None:
    """For going through them again and again. Copies of just those that a method would use."""
    if calibration is None:
        return None
    _check_iterable(calibration)
    return sample(calibration, _MOST_BYTES, _copied)


def _copied(feeds: Feeds, number: int) -> Feed:
    if not isinstance(feeds, Mapping):
        raise WorkbenchError(f"A calibration sample is a dict of arrays by input name, not a {type(feeds).__name__}.")
    return {name: np.array(array) for name, array in feeds.items()}


def _check_iterable(calibration: object) -> None:
    if isinstance(calibration, Mapping | str | np.ndarray) or not isinstance(calibration, Iterable):
        raise WorkbenchError(
            "calibration is an iterable of feeds, such as a dataset or [{'image': x}, ...], "
            f"not a {type(calibration).__name__}."
        )


def _usable(graph: ir.Graph, session: Callable[[], Session], feeds: Feeds, number: int) -> Feed:
    try:
        arrays = copy_feeds(graph, feeds)
    except WorkbenchError as error:
        raise WorkbenchError(f"Calibration sample {number} does not fit the model. {error}") from error
    if odd := [name for name, array in arrays.items() if array.dtype.kind == "f" and not np.isfinite(array).all()]:
        for name, output in session().run(arrays).items():
            if (array := np.asarray(output)).dtype.kind == "f" and array.size and not np.isfinite(array).any():
                raise WorkbenchError(
                    f"Calibration sample {number} has NaN or infinity in '{odd[0]}', and that fills all of '{name}'."
                )
    return arrays
