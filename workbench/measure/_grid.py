"""Sweeping a grid of configurations, here or on a Dask cluster."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Generator, Iterable, Mapping
from typing import Any

from workbench._dataset import Dataset
from workbench._errors import WorkbenchError, check_positive
from workbench._files import StrPath
from workbench._progress import progress
from workbench.compress._samples import listed_samples
from workbench.graph._model import Model, check_model
from workbench.measure._cluster import on_cluster, worker_states
from workbench.measure._configuration import Configuration
from workbench.measure._inputs import Inputs
from workbench.measure._machine import describe_machine
from workbench.measure._private import impersonal
from workbench.measure._record import Record
from workbench.measure._steps import STEPS, Row
from workbench.measure._store import Store
from workbench.measure._study import Study
from workbench.measure._trials import GivenFeeds
from workbench.runtime._examples import shapes_of
from workbench.runtime._feeds import Feeds, Shapes

_MOST_CONFIGURATIONS = 10_000


def sweep_grid(
    model: Model,
    grid: Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]],
    *,
    shapes: Shapes | None = None,
    data: Dataset | None = None,
    feeds: GivenFeeds | None = None,
    calibration: Iterable[Feeds] | None = None,
    seconds: float = 1.0,
    cache: StrPath | bool = True,
    client: Any = None,
) -> Record:
    """Measure every configuration of a grid, as the explorer does one, to a table with a row for each.

    grid:    the values to try for each of the explorer's settings, such as {"sparsity": [0, 0.8], "threads": [1, 2]};
             or a list of settings. A configuration that fails is a row that says why.
    feeds:   to compare results on, as for `wb.diff`. The first are timed.
    seconds: how long to time each for.
    cache:   a folder for the finished rows, so that the same call resumes. By default, in the user's cache folder.
    client:  a `distributed.Client`, to run on its cluster.
    """
    check_model(model)
    settings, inputs = _settings(grid), Inputs.of(model, shapes, data, feeds)
    timed, study = (
        inputs.timed(model),
        Study(model, inputs, listed_samples(calibration), check_positive("seconds", seconds)),
    )
    store = Store(cache, study, None if client is None else worker_states(client))
    rows, waiting = dict[int, Row](), dict[int, Configuration]()
    for index, own in enumerate(settings):
        try:
            configuration = Configuration.of(own)
        except WorkbenchError as error:
            rows[index] = {
                "label": ", ".join(f"{k}={v}" for k, v in own.items()),
                "status": "failed",
                "reason": str(error),
            }
        else:
            if row := store.get(configuration):
                rows[index] = row
            else:
                waiting[index] = configuration

    measured = _locally(study, waiting) if client is None else on_cluster(study, waiting, client)
    with contextlib.closing(measured):
        for index, row in progress("Sweeping", measured, total=len(waiting), unit=" configurations"):
            rows[index] = row = finished(waiting[index], row)
            store.put(waiting[index], record_of(model, timed, [row]))
    return record_of(model, timed, [rows[index] for index in range(len(settings))])


def finished(configuration: Configuration, row: Row) -> Row:
    """A flat row, with its settings and its status."""
    failures = [impersonal(row[key]) for key in ("reason", *(f"{step}_failure" for step in STEPS)) if row.get(key)]
    settings = {
        **vars(configuration),
        "passes": ",".join(configuration.passes),
        "options": json.dumps(configuration.options),
        "schedules": json.dumps(configuration.schedules),
    }
    numbers = {key: value for key, value in row.items() if not key.endswith("_failure")}
    status = {"status": "failed" if failures else row.get("status", "done"), "reason": next(iter(failures), None)}
    return {"label": configuration.label(), **settings, **numbers, **status}


def record_of(model: Model, feeds: Feeds, rows: list[Row]) -> Record:
    return Record(
        "grid", describe_machine(), {"model": model._label, "shapes": shapes_of(feeds)}, {"configurations": rows}
    )


def _settings(grid: Any) -> list[Mapping[str, Any]]:
    def is_list(values: Any) -> bool:
        return isinstance(values, Iterable) and not isinstance(values, str | Mapping)

    if isinstance(grid, Mapping):
        axes = {name: list(values) if is_list(values) else [values] for name, values in grid.items()}
        grid = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    found = list(itertools.islice(grid, _MOST_CONFIGURATIONS + 1)) if is_list(grid) else []
    if not found or not all(isinstance(each, Mapping) for each in found):
        raise WorkbenchError("grid has the values to try for each setting, such as {'sparsity': [0, 0.5, 0.9]}.")
    if len(found) > _MOST_CONFIGURATIONS:
        raise WorkbenchError(f"The grid has more than the limit of {_MOST_CONFIGURATIONS:,} configurations.")
    return found


def _locally(study: Study, waiting: Mapping[int, Configuration]) -> Generator[tuple[int, Row], None, None]:
    if not waiting:
        return
    with contextlib.closing(study.measurer()) as measurer:
        for index, configuration in waiting.items():
            model, row = study.make(configuration)
            yield index, row | study.measure(measurer, model, configuration, STEPS)
