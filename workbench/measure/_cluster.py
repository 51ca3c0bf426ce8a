"""Running a sweep on a Dask cluster."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import onnx

from workbench._errors import WorkbenchError
from workbench.graph._load import load_proto
from workbench.graph._model import Model
from workbench.measure._configuration import Configuration
from workbench.measure._steps import Row
from workbench.measure._study import Study
from workbench.passes._driver import Pass
from workbench.passes._registry import BY_NAME, register

_UNTIMED, _TIMED = ("error", "accuracy", "memory"), ("latency",)


def on_cluster(
    study: Study, waiting: Mapping[int, Configuration], client: Any
) -> Generator[tuple[int, Row], None, None]:
    """In rounds. All workers make and check models, and when all have finished each host times one at a time."""
    if not callable(getattr(client, "scheduler_info", None)):
        raise WorkbenchError(
            f"client must be a distributed.Client, from the 'dask' extra, not a {type(client).__name__}."
        )
    passes = [each for each in BY_NAME.values() if each.own]
    sent = client.scatter([dataclasses.replace(study, model=_Sent(study.model))], hash=False)[0] if waiting else None  # type: ignore[arg-type]
    left, under_way = list(waiting), list[Any]()
    try:
        while left:
            if not (workers := client.scheduler_info(n_workers=-1)["workers"]):
                raise WorkbenchError("The Dask cluster has no workers.")
            hosts = list({info["host"]: address for address, info in workers.items()}.values())
            count = sum(info["nthreads"] for info in workers.values())
            batch, left = left[:count], left[count:]
            under_way = made = [client.submit(_make, sent, waiting[index], passes, pure=False) for index in batch]
            rows = [_result(client.submit(_row_of, each, pure=False)) for each in made]
            for start in range(0, len(batch), len(hosts)):
                turn = list(zip(batch[start:], made[start:], rows[start:], hosts, strict=False))
                timed = [
                    client.submit(_time, sent, waiting[i], each, passes, workers=[host], pure=False)
                    for i, each, _, host in turn
                ]
                under_way = made + timed
                yield from [
                    (index, _result(times) | row) for (index, _, row, _), times in zip(turn, timed, strict=True)
                ]
    finally:
        client.cancel(under_way)


class _Sent:
    """A model on its way to another process, as ONNX. Its own constants may read files that only this one has."""

    def __init__(self, model: Model) -> None:
        self._bytes, self._label = model.to_onnx().SerializeToString(), model._label

    def open(self) -> Model:
        return Model(load_proto(onnx.load_from_string(self._bytes))._ir, self._label)


def _arrived(sent: Any, passes: Sequence[Pass]) -> Study:
    for each in passes:
        register(each)
    return dataclasses.replace(sent, model=sent.model.open())


def _make(sent: Any, configuration: Configuration, passes: Sequence[Pass]) -> tuple[_Sent | None, Row]:
    study = _arrived(sent, passes)
    model, row = study.make(configuration)
    with contextlib.closing(study.measurer()) as measurer:
        return _Sent(model) if model else None, row | study.measure(measurer, model, configuration, _UNTIMED)


def _row_of(made: tuple[_Sent | None, Row]) -> Row:
    return made[1]


def _time(sent: Any, configuration: Configuration, made: tuple[_Sent | None, Row], passes: Sequence[Pass]) -> Row:
    if made[0] is None:
        return {}
    with contextlib.closing((study := _arrived(sent, passes)).measurer()) as measurer:
        return study.measure(measurer, made[0].open(), configuration, _TIMED)


def _result(future: Any) -> Row:
    try:
        return future.result()
    except Exception as error:  # a worker that died, for one
        return {"reason": f"{type(error).__name__}: {error}"}
