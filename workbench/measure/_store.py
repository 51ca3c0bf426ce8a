"""The finished rows of sweeps, on disk."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
from collections.abc import Sequence
from pathlib import Path

from workbench._dataset import labels_of
from workbench._errors import WorkbenchError
from workbench._files import StrPath, as_path
from workbench._progress import progress
from workbench.backends._cache import cache_root
from workbench.graph._digest import digest_of
from workbench.measure._configuration import Configuration
from workbench.measure._machine import machine_state
from workbench.measure._record import Record
from workbench.measure._steps import Row
from workbench.measure._study import Study


class Store:
    """A measurement for each finished row, named by a digest of all that it depends on. Failures are tried again."""

    def __init__(self, cache: StrPath | bool, study: Study, workers: Sequence[str] | None) -> None:
        """`workers` are the states of a cluster's machines, if it is they that measure."""
        self._folder: Path | None = None
        if cache is False or cache is None:
            return
        self._folder = cache_root() / "sweeps" if cache is True else as_path(cache)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise WorkbenchError(f"Cannot make the folder '{self._folder}': {error.strerror}.") from error
        inputs, scored, self._here = study.inputs, study.inputs.scored(), machine_state()
        labels = scored and (
            labels_of(scored).tolist(),
            len(scored.classes),
            scored._open_ended,
            len(inputs.data or ()),
        )
        groups = [[inputs.timed(study.model)], inputs.feeds or (), scored or (), study.calibration or ()]
        facts = digest_of(study.model), inputs.shapes, labels, list(map(len, groups)), study.seconds
        self._digest = hashlib.sha256(repr((facts, self._here, workers)).encode())
        for sample in progress("Reading samples", itertools.chain(*groups)):
            for name, array in sample.items():
                content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
                self._digest.update(repr((name, array.dtype, array.shape)).encode() + content)

    def get(self, configuration: Configuration) -> Row | None:
        with contextlib.suppress(WorkbenchError, LookupError):  # absent or damaged, it is measured again
            return Record.load(path).tables["configurations"][0] if (path := self._path(configuration)) else None
        return None

    def put(self, configuration: Configuration, record: Record) -> None:
        is_done = record.tables["configurations"][0]["status"] == "done"
        if (path := self._path(configuration)) and is_done and machine_state() == self._here:  # no edit meanwhile
            record.save(path)

    def _path(self, configuration: Configuration) -> Path | None:
        if self._folder is None or configuration.own_passes:  # no digest covers all that a user's function reads
            return None
        digest = self._digest.copy()
        digest.update(
            json.dumps([vars(configuration), configuration.backend == "cuda" and _gpu()], sort_keys=True).encode()
        )
        return self._folder / f"{digest.hexdigest()[:32]}.json"


def _gpu() -> str | None:
    with contextlib.suppress(ImportError):
        import torch

        return torch.cuda.get_device_name() if torch.cuda.is_available() else None
    return None
