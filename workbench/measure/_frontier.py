"""What `accelerate` found, beside the peers and the cheap alternatives to it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench._dataset import Feed
from workbench._errors import WorkbenchError, check_choices, check_positive
from workbench._progress import progress
from workbench._timing import beside, interleave
from workbench.compress._pool import Pool
from workbench.compress._samples import listed_samples
from workbench.compress.search._interval import of_events
from workbench.compress.search._judge import Budget, Judge, Verdict
from workbench.compress.search._picture import Size, shrunk, smaller_sizes
from workbench.compress.search._report import AccelerateReport
from workbench.graph._model import Model, Result
from workbench.graph._session import open_session
from workbench.graph._shapes import infer_shapes, with_input_shapes
from workbench.measure._engines import INT8, OURS, PEER, PEERS, Engine, has_openvino, open_engine
from workbench.measure._int8 import PeersInt8
from workbench.measure._machine import describe_machine
from workbench.measure._private import impersonal
from workbench.measure._record import Record
from workbench.runtime._examples import shapes_of
from workbench.runtime._feeds import Feeds

_SIZES = 3  # of smaller pictures


@dataclass(frozen=True)
class _Entry:
    engine: str
    role: str  # "candidate", "chosen", "original", "smaller" or "our model"
    what: str
    open: Callable[[], Engine]
    size: Size | None = None  # that it is given its pictures in, at no cost in time

    def given(self, feeds: Feeds) -> Feeds:
        return shrunk(feeds, self.size) if self.size else feeds

    def run(self, engine: Engine, feeds: Feeds) -> dict[str, Any]:
        return engine.run(self.given(feeds))


def frontier(
    result: Result[AccelerateReport],
    calibration: Iterable[Feeds],
    data: Iterable[Feeds],
    *,
    engines: Iterable[str] | None = None,
    seconds: float = 10.0,
) -> Record:
    """Score the best candidates of `wb.accelerate` on `data`, and time them in one run with the peers: in float32,
    in their own int8, in that on smaller pictures, and running the model that we chose.

    calibration: feeds for the peers' quantisers.
    data:        feeds of one shape that the search has not seen, with or without labels.
    engines:     of "openvino", "onnxruntime-int8" and "openvino-int8". By default all that are installed.
    """
    from workbench.backends.cpu._target import host_target

    if not isinstance(report := getattr(result, "report", None), AccelerateReport):
        raise WorkbenchError(f"Expected the result of wb.accelerate, not {result!r:.200}.")
    installed = [name for name in PEERS if has_openvino() or "openvino" not in name]
    names = list(dict.fromkeys([PEER, *check_choices("engine", installed if engines is None else engines, PEERS)]))
    seconds, original = check_positive("seconds", seconds), report.candidates[0]._model
    assert original is not None
    held, loss = Pool(original._ir.graph, data, "data"), report.accuracy_loss
    feeds = held[0]
    if any(shapes_of(each) != shapes_of(feeds) for each in progress("Reading samples", held)):
        raise WorkbenchError("The peers are opened for one shape, so all of data must have it. Pad texts alike.")
    # With labels, the loss is counted and need not be estimated.
    budget = Budget(report.agreement, loss) if held.labels is None else Budget(report.agreement or 0, None)
    judge = Judge(original._ir.graph, open_session(original, optimized=False).run, held, budget, report.compared)
    least = (judge.of_the_original().accuracy or 0) - (1 if loss is None else loss) - 1e-9
    rows, calls, skipped = [], [], []
    for entry in progress("Scoring", list(_entries(report, names, list(listed_samples(calibration) or ()), feeds))):
        try:
            engine = entry.open()
            verdict = judge.verdict(functools.partial(entry.run, engine))
        except WorkbenchError as error:
            if entry.engine == OURS or (entry.engine, entry.role) == (PEER, "original"):
                raise
            skipped.append({"engine": entry.engine, "reason": f"{entry.what}: {impersonal(str(error))}"})
            continue
        keeps = verdict.harm <= 1 and (verdict.accuracy is None or verdict.accuracy >= least)
        known = {"engine": entry.engine, "role": entry.role, "what": entry.what, "keeps_budget": bool(keeps)}
        rows.append(known | _scores(verdict, len(judge.held)))
        calls.append(functools.partial(engine.run, entry.given(feeds)))
    times = interleave(dict(enumerate(calls)), seconds)
    settings = {"model": original._label, "shapes": shapes_of(feeds), "threads": report.threads, "seconds": seconds}
    settings |= {"isa": host_target(None).isa, "pictures": len(judge.held)}
    settings |= {"agreement": report.agreement, "accuracy_loss": loss}
    points = [row | beside(times[index], times[0]) for index, row in enumerate(rows)]
    return Record("frontier", describe_machine(), settings, {"points": points, "skipped": skipped})


def _entries(report: AccelerateReport, names: list[str], calibration: list[Feed], feeds: Feeds) -> Iterator[_Entry]:
    """ONNX Runtime on the original comes first."""
    original, chosen = report.candidates[0]._model, report.candidates[report.chosen]
    assert original is not None
    assert chosen._model is not None

    def plain(name: str, model: Model) -> Callable[[], Engine]:
        return functools.partial(open_engine, name, model, shapes_of(feeds), report.threads, None)

    def in_int8(name: str, size: Size | None) -> Engine:
        if size is None:
            return PeersInt8(original, calibration).open(name, shapes_of(feeds), report.threads)
        smaller = with_input_shapes(original, shapes := shapes_of(shrunk(feeds, size)))
        infer_shapes(smaller._ir)
        return PeersInt8(smaller, [shrunk(each, size) for each in calibration]).open(name, shapes, report.threads)

    for name in names:
        opening = functools.partial(in_int8, name, None) if name in INT8 else plain(name, original)
        yield _Entry(name, "original", "the original", opening)
    for trial in report.candidates:
        if trial._model is not None:
            yield _Entry(OURS, "chosen" if trial is chosen else "candidate", str(trial.form), plain(OURS, trial._model))
    for name in (name for name in names if name not in INT8 and report.chosen):
        yield _Entry(name, "our model", "our model", plain(name, chosen._model))
    sizes = dict.fromkeys(filter(None, [*smaller_sizes(feeds)[:_SIZES], chosen.form.picture]))
    for name, size in itertools.product((name for name in names if name in INT8), sizes):
        yield _Entry(name, "smaller", "a {}x{} image".format(*size), functools.partial(in_int8, name, size), size)


def _scores(verdict: Verdict, count: int) -> dict[str, Any]:
    found = {"agreement": verdict.agreement}
    if verdict.accuracy is not None:
        found["accuracy"] = of_events(np.arange(count) < round(verdict.accuracy * count))
    return {name + end: x for name, own in found.items() for end, x in zip(("_low", "", "_high"), own, strict=True)}
