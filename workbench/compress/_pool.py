"""Any number of samples, to be read in any order and again and again, in bounded memory."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench._dataset import Dataset, Feed
from workbench._errors import WorkbenchError
from workbench._progress import progress
from workbench._sampling import MOST_STREAMED, bytes_of, spread
from workbench.compress._samples import listed_samples
from workbench.runtime._feeds import Feeds, copy_feeds

_KEPT_BYTES = 5 * 2**27  # of pictures that have been decoded. Others are decoded each time
_WHOLE_BYTES = 2**32


class Pool(Sequence[Feed]):
    """In an order whose every beginning is from all over the data. Its feeds are not to be written to."""

    def __init__(self, graph: ir.Graph, data: Iterable[Feeds], name: str, whole: bool = False) -> None:
        """Of a generator it keeps what calibration would, unless it is to be `whole`."""
        if isinstance(data, Mapping | str | np.ndarray) or not isinstance(data, Iterable):
            raise WorkbenchError(
                f"{name} is an iterable of feeds, such as a dataset or [{{'image': x}}, ...], "
                f"not a {type(data).__name__}."
            )
        if not isinstance(data, Dataset | Sequence):
            data = _listed(data, name) if whole else listed_samples(data) or []
        if not len(data):
            raise WorkbenchError(f"{name} has no samples in it.")
        self.source, self._graph, self._name, self._order = data, graph, name, spread(len(data))
        self._kept, self._shunned = dict[int, Feed](), frozenset[bytes]()
        self[0]  # so that data for another model is refused at once

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[Feed]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            (part := copy.copy(self))._order = self._order[index]
            return part
        for each in range(index, index + len(self)):
            feeds = self._read(int(self._order[each % len(self)]))
            if not self._shunned or digest(feeds) not in self._shunned:
                return feeds
        raise WorkbenchError(f"Every sample of {self._name} is one that the result is to be judged on. Give others.")

    @property
    def labels(self) -> np.ndarray | None:
        labels = self.source.labels if isinstance(self.source, Dataset) else None
        return None if labels is None else labels[self._order]

    def without(self, digests: Collection[bytes]) -> Pool:
        """The next sample stands in for each of these."""
        (part := copy.copy(self))._shunned = frozenset(digests)
        part[0]
        return part

    def _read(self, place: int) -> Feed:
        if place in self._kept:
            return self._kept[place]
        given = self.source._batch([place]) if isinstance(self.source, Dataset) else self.source[place]
        try:
            feeds = copy_feeds(self._graph, given)
        except WorkbenchError as error:
            raise WorkbenchError(f"Sample {place + 1} of {self._name} does not fit the model. {error}") from error
        if isinstance(self.source, Dataset) and len(self._kept) * bytes_of(feeds) < _KEPT_BYTES:
            self._kept[place] = feeds
        return feeds


def digest(feeds: Feeds) -> bytes:
    return hashlib.sha256(b"".join(np.asarray(x).tobytes() for _, x in sorted(feeds.items()))).digest()


def _listed(stream: Iterable[Feeds], name: str) -> list[Feeds]:
    """Copies, since a generator may fill the same array again."""
    kept, room = [], _WHOLE_BYTES
    for feeds in progress("Reading samples", stream):
        kept.append(copy.deepcopy(feeds))
        if (room := room - bytes_of(feeds)) < 0 or len(kept) > MOST_STREAMED:
            raise WorkbenchError(f"{name} has not ended after {len(kept):,} samples. Give a list or a dataset.")
    return kept
