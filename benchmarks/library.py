"""The exported MobileNetV2 beside `fn.run`, on this machine."""

import subprocess
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import workbench as wb
from benchmarks._table import print_targets, spread
from tests.helpers import assert_same, reference
from tests.libraries import Library, address, built
from workbench._timing import interleave, latency

SECONDS, STARTS = 10, 100
SCALING = {"mean": 0.5, "std": 0.5, "size": 224, "resize": 256}


def forms(path):
    """The model in three forms, and a picture."""
    model, pictures = wb.load(path), wb.zoo.pictures(path.with_name("unlabelled"), input="image", **SCALING)
    sparse, quantised = wb.prune(model, 0.8, scope="layer"), wb.quantize(model, calibration=list(pictures[:64]))
    feeds = {name: np.ascontiguousarray(x) for name, x in next(iter(pictures)).items()}  # or `run` would copy it
    return {"float32": model, "80% zeros": sparse.model, "int8": quantised.model}, feeds


def caller(library, threads, x, y):
    """It wakes its helpers before each run, as the function does."""

    def help(wake, thread):
        while wake.acquire():
            library.help(thread)

    wakes, arguments = [threading.Lock() for _ in range(1, threads)], [address(x) for x in (library.workspace, x, y)]
    for thread, wake in enumerate(wakes, 1):
        threading.Thread(target=help, args=(wake, thread), daemon=True).start()

    def call():
        for wake in filter(lambda each: each.locked(), wakes):
            wake.release()
        assert library.functions.model_run(*arguments) == 0

    return call


def seconds_to_answer(folder, x, expected):
    """From before the process starts until it has ended, with its files in the system's cache."""
    x.tofile(folder / "x")
    command, times = [built(folder), *(folder / name for name in ("model.weights", "x", "y"))], []
    for _ in range(STARTS):
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - start)
    assert (folder / "y").read_bytes() == expected.tobytes()
    return np.array(times)


def measured(model, feeds, threads, folder):
    function = wb.compile(model, threads=threads)
    function.export(folder)
    (x,), (expected,), library = feeds.values(), function.run(feeds).values(), Library(folder)
    assert library.init(library.weights) == "OK"
    call = caller(library, threads, x, y := np.zeros_like(expected))
    rounds = interleave({"function": lambda: function.run(feeds), "library": call}, SECONDS)
    timing, size = latency(rounds["library"], rounds["function"]), (folder / "model.o").stat().st_size
    quartiles = [timing[f"speedup{key}"] for key in ("_q1", "", "_q3")]
    yield "speed over fn.run", f"{spread(quartiles)}, {timing['median_ms']:.2f} ms", "0.97x", quartiles[1] >= 0.97
    is_same = y.tobytes() == expected.tobytes()
    yield "bits", "the same" if is_same else "others", "the same", is_same
    yield "object file", f"{size / 1e3:.0f} kB", "1 MB", size < 1e6
    middle, late = 1e3 * np.percentile(seconds_to_answer(folder, x, expected), [50, 95])
    yield "a whole process", f"{middle:.1f} ms, and {late:.1f} at the 95th percentile", "20 ms", middle <= 20


def main(path):
    (models, feeds), rows = forms(path), []
    for name, model in models.items():
        assert_same(wb.compile(model).run(feeds), reference(model, feeds), 0.1 if name == "int8" else 1e-4)
        for threads in (1, 2):
            with tempfile.TemporaryDirectory() as folder:
                found = list(measured(model, feeds, threads, Path(folder)))
            rows += [(f"{name}, {threads} thread{'s' * (threads > 1)}: {what}", *rest) for what, *rest in found]
    return print_targets(rows)
