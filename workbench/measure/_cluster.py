"""Running a sweep on a Dask cluster."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any

import onnx

from workbench._errors import WorkbenchError
from workbench.graph._model import Model
from workbench.graph.io._load import load_proto
from workbench.measure._configuration import Configuration
from workbench.measure._machine import machine_state
from workbench.measure._steps import Row
from workbench.measure._study import Study
from workbench.passes._driver import Pass
from workbench.passes._registry import BY_NAME, register

_UNTIMED, _TIMED = ("error", "accuracy", "memory"), ("latency",)
_PATIENCE = 60.0  # seconds for a worker to come back


def worker_states(client: Any) -> list[str]:
    """What its workers' measurements depend on."""
    if not callable(getattr(client, "scheduler_info", None)):
        raise WorkbenchError(
            f"client must be a distributed.Client, from the 'dask' extra, not a {type(client).__name__}."
        )
    try:
        return sorted(set(client.run(machine_state).values()))
    except Exception as error:  # a worker that lacks the workbench, for one
        raise WorkbenchError(f"The Dask cluster cannot run the workbench. {type(error).__name__}: {error}") from error


def on_cluster(
    study: Study, waiting: Mapping[int, Configuration], client: Any
) -> Generator[tuple[int, Row], None, None]:
    """In rounds. All workers make and check models, and when all have finished each host times one at a time."""
    passes = [each for each in BY_NAME.values() if each.own]
    packed = dataclasses.replace(study, model=_Sent(study.model)) if waiting else None  # type: ignore[arg-type]
    left, under_way, sent = list(waiting), list[Any](), None
    numbers: dict[str, int] = {}  # a row has these, since it may be published
    try:
        while left:
            if not (workers := _workers(client)):
                raise WorkbenchError("The Dask cluster has no workers.")
            if sent is None or sent.status != "finished":  # it is lost with the last worker that holds it
                (sent,) = client.scatter([packed], hash=False, broadcast=True)
            hosts, count = sorted({each["host"] for each in workers}), sum(each["nthreads"] for each in workers)
            numbers = {host: number for number, host in enumerate(dict.fromkeys([*numbers, *hosts]), 1)}
            batch, left = left[:count], left[count:]
            under_way = made = [client.submit(_make, sent, waiting[index], passes, pure=False) for index in batch]
            rows = [_result(client, client.submit(_row_of, each, pure=False)) for each in made]
            for start in range(0, len(batch), len(hosts)):
                turn = list(zip(batch[start:], made[start:], rows[start:], hosts, strict=False))
                timed = [
                    client.submit(_time, sent, waiting[i], each, passes, workers=[host], pure=False)
                    for i, each, _, host in turn
                ]
                under_way = made + timed
                yield from [
                    (index, _result(client, times, host) | row | {"host": f"host {numbers[host]}"})
                    for (index, _, row, host), times in zip(turn, timed, strict=True)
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


def _workers(client: Any) -> list[dict[str, Any]]:
    return list(client.scheduler_info(n_workers=-1)["workers"].values())


def _result(client: Any, future: Any, host: str | None = None) -> Row:
    """Dask itself would wait for ever for a worker that may run it."""
    seen = time.monotonic()
    while not future.done():
        with contextlib.suppress(TimeoutError, CancelledError):
            future.exception(_PATIENCE / 12)  # asking the scheduler often would disturb a timing on its host
            break
        if any(host in (None, each["host"]) for each in _workers(client)):
            seen = time.monotonic()
        elif time.monotonic() - seen > _PATIENCE:
            future.cancel()
            return {"reason": f"There is no worker left on {'its host' if host else 'the cluster'}."}
    try:
        return future.result()
    except Exception as error:  # a worker that died, for one
        return {"reason": f"{type(error).__name__}: {error}"}
