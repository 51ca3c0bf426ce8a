"""The exported MobileNetV2 beside `fn.run`, on this machine."""

import subprocess
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import workbench as wb
from benchmarks._results import Results
from benchmarks._table import against, ms, on, target
from benchmarks.speed import SCALING
from tests.helpers import assert_same, reference
from tests.libraries import Library, address, built
from workbench._timing import interleave, speedup

SECONDS, STARTS = 10, 100


def forms(path):
    """The model in three forms, and a picture."""
    model, pictures = wb.load(path), wb.zoo.pictures(path.with_name("unlabelled"), input="image", **SCALING)
    sparse, quantised = wb.prune(model, 0.8, scope="layer"), wb.quantize(model, calibration=list(pictures[:64]))
    feeds = {name: np.ascontiguousarray(x) for name, x in next(iter(pictures)).items()}  # or `run` would copy it
    return {"float32": model, "80% sparse": sparse.model, "int8": quantised.model}, feeds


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


def measure(results, name, model, feeds, threads, folder):
    function = wb.compile(model, threads=threads)
    function.export(folder)
    (x,), (expected,), library = feeds.values(), function.run(feeds).values(), Library(folder)
    assert library.init(library.weights) == "OK"
    call = caller(library, threads, x, y := np.zeros_like(expected))
    times = interleave({"function": lambda: function.run(feeds), "library": call}, SECONDS)
    results.check(y.tobytes() == expected.tobytes(), f"{name}, {on(threads)}: the library gives the bits of `fn.run`")
    case, size = {"Model": name, "Threads": threads}, (folder / "model.o").stat().st_size
    row = case | {"Library, ms": ms(times["library"]), "`fn.run`, ms": ms(times["function"])}
    row |= against(speedup(times["library"], times["function"]), 0.97)
    results.add("One call", row | {"`model.o`": f"{size / 1e3:.0f} kB", "Size target": target("1 MB", size < 1e6)})
    middle, late = 1e3 * np.percentile(seconds_to_answer(folder, x, expected), [50, 95])
    row = case | {"Median, ms": f"{middle:.1f}", "Target": target("20 ms", middle <= 20)}
    results.add("A whole process", row | {"95th percentile, ms": f"{late:.1f}"})


def main(path):
    (models, feeds), results = forms(path), Results("library")
    for name, model in models.items():
        assert_same(wb.compile(model).run(feeds), reference(model, feeds), 0.1 if name == "int8" else 1e-4)
        for threads in (1, 2):
            with tempfile.TemporaryDirectory() as folder:
                measure(results, name, model, feeds, threads, Path(folder))
    yield results
