"""Latency beside the peers, for one model or over a range of sparsities."""

from __future__ import annotations

import functools
import json
import time
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from threadpoolctl import threadpool_limits

from workbench._dataset import Dataset, labels_of
from workbench._errors import WorkbenchError, check_choices, check_count, check_positive, listed
from workbench._progress import progress
from workbench._timing import beside, interleave
from workbench.compress._prune import prune
from workbench.compress.prune._patterns import check_sparsity
from workbench.graph._model import Model, check_model, weight_bytes
from workbench.graph._session import open_session
from workbench.measure._engines import ENGINES, INT8, OURS, PEER, PEERS, Engine, has_openvino, open_engine
from workbench.measure._int8 import PeersInt8
from workbench.measure._kernel_times import peaks_for, time_kernels
from workbench.measure._machine import describe_machine
from workbench.measure._private import impersonal
from workbench.measure._quality import accuracy, checker, drift
from workbench.measure._record import Record
from workbench.passes._purposes import COMPILING
from workbench.passes._registry import Options
from workbench.runtime._code import MOST_THREADS
from workbench.runtime._compile import compile
from workbench.runtime._examples import example_feeds, shapes_of
from workbench.runtime._feeds import Feeds, Shapes
from workbench.runtime._function import Function

Row = dict[str, Any]
_TOGETHER_BYTES = 2**28  # a sweep times as many pruned models together as have this much in weights


def benchmark(
    model: Model,
    shapes: Shapes | None = None,
    *,
    threads: int = 1,
    engines: Iterable[str] | None = None,
    data: Dataset | None = None,
    original: Model | None = None,
    calibration: Iterable[Feeds] | None = None,
    seconds: float = 3.0,
    isa: str | None = None,
    passes: Iterable[str] | None = None,
    disable: Iterable[str] | None = None,
    options: Options | None = None,
) -> Record:
    """Time `model` on several engines, interleaved, and check each one's outputs against the reference.

    engines: any of "workbench", "onnxruntime", "openvino", "numpy" and "scipy". By default the first two,
             and OpenVINO where it is installed. "channels_first" and "channels_last" are ours in that layout.
             "onnxruntime-int8" and "openvino-int8" are those peers on what their own quantisers make.
    data:    labelled pictures, to score each engine's accuracy and to time it on. Without them it gets noise.
    original: the float model that `model` was made from. The peers get that one in its place.
    calibration: feeds for the peers' quantisers. With them, the default engines include the peers' int8.
    seconds: how long to time for, over all engines.
    passes, disable, options: as for `compile`, for every engine but ONNX Runtime and OpenVINO.
    """
    bench = Bench(model, shapes, threads, engines, data, seconds, isa, original, calibration)
    bench.choose_passes(passes, disable, options)
    ((opened, rows),) = bench.race([model])
    if data is not None:
        with threadpool_limits(threads):
            rows = [row | accuracy(opened[row["engine"]], data) for row in rows]
    tables = {"engines": rows}
    if isinstance(ours := opened.get(OURS), Function):
        bench.settings |= peaks_for(threads, isa, in_integers=any(x.in_integers for x in ours._profile(bench.feeds)))
        (tables["layers"],) = time_kernels([ours], bench.feeds, bench.settings, min(seconds / 6, 0.5))
    return bench.record("benchmark", tables)


def sweep_sparsity(
    model: Model,
    sparsities: Iterable[float] = (0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95),
    shapes: Shapes | None = None,
    *,
    threads: int = 1,
    engines: Iterable[str] | None = None,
    data: Dataset | None = None,
    seconds: float = 1.0,
    scope: str | None = None,
) -> Record:
    """Prune by magnitude to each sparsity, and measure latency as `benchmark` does, with what the pruning cost:
    accuracy if there is `data`, and always the drift of the outputs from the dense model's.
    `seconds` is for each sparsity, and `scope` is as for `prune`."""
    bench = Bench(model, shapes, threads, engines, data, seconds, None)
    if not isinstance(sparsities, Iterable) or not (shares := [check_sparsity(each) for each in sparsities]):
        raise WorkbenchError(f"sparsities is a list of shares from 0 to 1, not {sparsities!r}.")
    dense = open_session(model, optimized=False).run(bench.feeds)
    tables: dict[str, list[Row]] = {"engines": [], "quality": []}
    # The sparsities take turns too. Otherwise a drift in the machine's speed would look like an effect of pruning.
    together = max(1, _TOGETHER_BYTES // max(1, weight_bytes(model._ir)))
    for first in progress("Sweeping", range(0, len(shares), together), disable=len(shares) <= together):
        group = shares[first : first + together]
        models = [prune(model, sparsity, scope=scope).model for sparsity in group]
        for sparsity, pruned, (opened, rows) in zip(group, models, bench.race(models), strict=True):
            ours = opened.get(OURS) or compile(pruned, bench.settings["shapes"])
            scores = {} if data is None else accuracy(ours, data)
            tables["engines"] += [{"sparsity": sparsity, **row} for row in rows]
            tables["quality"].append({"sparsity": sparsity, "drift": drift(ours.run(bench.feeds), dense), **scores})
    return bench.record("sweep", tables)


class Bench:
    """The conditions of a measurement, checked once."""

    def __init__(
        self,
        model: Model,
        shapes: Shapes | None,
        threads: int,
        engines: Iterable[str] | None,
        data: Dataset | None,
        seconds: float,
        isa: str | None,
        original: Model | None = None,
        calibration: Iterable[Feeds] | None = None,
        choices: Collection[str] = ENGINES,
    ) -> None:
        from workbench.backends.cpu._target import host_target

        self.feeds = example_feeds(model, shapes)
        if data is not None:
            labels_of(data)
            asked, self.feeds = shapes_of(self.feeds), next(iter(data))
            if shapes is not None and asked != shapes_of(self.feeds):
                raise WorkbenchError(f"The data comes as {shapes_of(self.feeds)}, so leave shapes= out.")

        self._optional = ("openvino", "openvino-int8") if engines is None else ()
        if engines is None:
            peers = [name for name in PEERS if has_openvino() or name not in self._optional]
            engines = [
                name for name in (OURS, *peers) if name in choices and (calibration is not None or name not in INT8)
            ]
        self._names: list[str] = check_choices("engine", engines, choices)
        if not self._names:
            raise WorkbenchError(f"engines is empty. Choose from: {listed(choices)}.")
        self._skipped: dict[str, str] = {}
        self._passes: Row = {}
        self.settings: Row = {
            "model": model._label,
            "shapes": shapes_of(self.feeds),
            "threads": check_count("threads", threads, MOST_THREADS),
            "isa": host_target(isa).isa,
            "seconds": check_positive("seconds", seconds),
            "pictures": None if data is None else len(data),
        }
        self._original = original
        if original is not None:
            check_model(original)
            self.settings["original"] = original._label
        if quantised := [name for name in self._names if name in INT8]:
            if calibration is None:
                raise WorkbenchError(
                    f"'{quantised[0]}' needs calibration=, which wb.measure.benchmark and compare_models take."
                )
            self._int8 = PeersInt8(original or model, calibration)
            self.settings["calibration"] = self._int8.count

    def choose_passes(
        self, passes: Iterable[str] | None, disable: Iterable[str] | None, options: Options | None
    ) -> None:
        if (chosen := COMPILING.choose(passes, disable, options)) != COMPILING.choose() or options:
            self._passes = {"passes": [each.name for each in chosen], "options": options or {}}
            self.settings |= json.loads(json.dumps(self._passes, default=repr), parse_constant=str)

    def race(self, models: Sequence[Model]) -> list[tuple[dict[str, Engine], list[Row]]]:
        """For each model, its engines and a row for each. All of them are timed in one interleaved run."""
        entries = [self.enter(model) for model in progress("Compiling", models)]
        calls = {
            (index, name): functools.partial(engine.run, self.feeds)
            for index, (opened, _) in enumerate(entries)
            for name, engine in opened.items()
        }
        with threadpool_limits(self.settings["threads"]):
            times = interleave(calls, self.settings["seconds"] * len(models))
        for index, (_, rows) in enumerate(entries):
            for row in rows:
                row |= beside(times[index, row["engine"]], times.get((index, PEER)))
        return entries

    def enter(self, model: Model) -> tuple[dict[str, Engine], list[Row]]:
        """Open each engine, and check its outputs."""
        shapes, threads, isa = (self.settings[key] for key in ("shapes", "threads", "isa"))
        opened, rows, checker_of = {}, [], functools.cache(lambda each: checker(each, self.feeds))
        for name in self._names:
            given = self._original if self._original and name in PEERS else model
            check = checker_of(given)
            try:
                if name in INT8:
                    self._int8.quantise(name)  # which is no part of the setup, as ours is not
                start = time.perf_counter()
                if name in INT8:
                    engine = self._int8.open(name, shapes, threads)
                else:
                    engine = open_engine(name, given, shapes, threads, isa, **self._passes)
                took = time.perf_counter() - start
                # A peer's int8 is another model than the reference, so its error is no fault.
                checked = check(engine.run(self.feeds)) | ({"agrees": None} if name in INT8 else {})
            except WorkbenchError as error:
                if name not in self._optional:
                    raise
                self._skipped[name] = impersonal(str(error))
                continue
            opened[name] = engine
            fallbacks = len(engine.fallback_nodes) if isinstance(engine, Function) else None
            rows.append({"engine": name, **checked, "setup_s": took, "fallback_nodes": fallbacks})
        return opened, rows

    def record(self, kind: str, tables: dict[str, list[Row]]) -> Record:
        skipped = [{"engine": name, "reason": reason} for name, reason in self._skipped.items()]
        return Record(kind, describe_machine(), self.settings, tables | {"skipped": skipped})
