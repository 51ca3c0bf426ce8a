"""The finished rows of sweeps, on disk."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from workbench._errors import WorkbenchError
from workbench._files import StrPath, as_path
from workbench._progress import progress
from workbench.backends._cache import cache_root
from workbench.graph._digest import digest_of
from workbench.measure._configuration import Configuration
from workbench.measure._machine import describe_machine
from workbench.measure._measurer import feeds_for
from workbench.measure._record import Record
from workbench.measure._steps import Row
from workbench.measure._study import Study
from workbench.runtime._examples import shapes_of


class Store:
    """A measurement for each finished row, named by a digest of all that it depends on. Failures are tried again."""

    def __init__(self, cache: StrPath | bool, study: Study) -> None:
        self._folder: Path | None = None
        if cache is False or cache is None:
            return
        self._folder = cache_root() / "sweeps" if cache is True else as_path(cache)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise WorkbenchError(f"Cannot make the folder '{self._folder}': {error.strerror}.") from error
        data, versions = study.data, describe_machine()["versions"]
        labels = None if data is None or data.labels is None else data.labels.tolist()
        feeds = shapes_of(feeds_for(study.model, study.shapes, data))
        counts = data and len(data), study.calibration and len(study.calibration)
        self._digest = hashlib.sha256(
            repr((digest_of(study.model), feeds, labels, counts, study.seconds, versions)).encode()
        )
        for sample in progress("Reading samples", itertools.chain(data or (), study.calibration or ())):
            for name, array in sample.items() if isinstance(sample, Mapping) else ():
                self._digest.update(repr((name, np.shape(array))).encode() + np.asarray(array).tobytes())

    def get(self, configuration: Configuration) -> Row | None:
        with contextlib.suppress(WorkbenchError, LookupError):  # absent or damaged, it is measured again
            return Record.load(path).tables["configurations"][0] if (path := self._path(configuration)) else None
        return None

    def put(self, configuration: Configuration, record: Record) -> None:
        if (path := self._path(configuration)) and record.tables["configurations"][0]["status"] == "done":
            record.save(path)

    def _path(self, configuration: Configuration) -> Path | None:
        if self._folder is None or configuration.own_passes:  # no digest covers all that a user's function reads
            return None
        digest = self._digest.copy()
        digest.update(json.dumps(vars(configuration), sort_keys=True).encode())
        return self._folder / f"{digest.hexdigest()[:32]}.json"
