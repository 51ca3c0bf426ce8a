"""The targets for compiling without constants, on an ImageNet MobileNetV2 and on gpt2-large's shape."""

import json
import os
import statistics
import subprocess
import sys

import workbench as wb
from benchmarks._table import print_targets
from tests.helpers import ROOT
from workbench.measure._launch import scratch_folder

MOST_SHARE, MOST_WARM_SECONDS, MOST_ARENA, MOST_PEAK = 0.2, 0.3, 1.1, 400e6
ROUNDS = 9

# The first compile of a process, so loading LLVM counts.
COMPILE_AND_SWAP = """if True:
    import json, sys, time
    import workbench as wb
    from tests.helpers import assert_same, reference
    first, second = map(wb.load, sys.argv[1:])
    start = time.perf_counter()
    fn = wb.compile(first)
    compiled = time.perf_counter()
    fn.collect_constants(second)
    collected = time.perf_counter()
    feeds = wb.measure.example_feeds(second)
    assert_same(fn.run(feeds), reference(second, feeds), 1e-4)
    assert not fn.fallback_nodes
    print(json.dumps([compiled - start, collected - compiled]))"""


def compile_and_swap(first, second, cache):
    environment = os.environ | {"WORKBENCH_CACHE": str(cache), "WORKBENCH_CACHE_MB": ""}
    command = [sys.executable, "-c", COMPILE_AND_SWAP, first, second]
    return json.loads(subprocess.run(command, cwd=ROOT, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def spread(values, unit):
    return f"{statistics.median(values):.2f}{unit} ({min(values):.2f}-{max(values):.2f})"


def mobilenet_rows(name, first, second, folder):
    """Each is what was measured, the figure, the target, and whether it is met."""
    for model, path in zip((first, second), paths := [folder / "first.onnx", folder / "second.onnx"], strict=True):
        wb.save(model, path)
    cold, warm = [], []
    for _ in range(ROUNDS):
        with scratch_folder(folder) as cache:
            cold.append(compile_and_swap(*paths, cache))
            warm.append(compile_and_swap(*paths, cache)[0])
    shares = [collect / compile for compile, collect in cold]
    times = "{1:.3f} s against {0:.2f} s".format(*map(statistics.median, zip(*cold, strict=True)))
    met = statistics.median(shares) <= MOST_SHARE
    yield f"New weights over a cold compile, {name}", f"{spread(shares, '')}: {times}", MOST_SHARE, met
    met = statistics.median(warm) < MOST_WARM_SECONDS
    yield f"Compile from a warm cache, {name}", spread(warm, " s"), f"{MOST_WARM_SECONDS} s", met
    bundle = wb.compile_without_constants(first).bundle
    ratio = bundle.arena_bytes / bundle.peak_live_bytes
    figure = f"{ratio:.3f}x: {bundle.arena_bytes / 1e6:.2f} MB"
    yield f"Arena over the peak of live bytes, {name}", figure, f"{MOST_ARENA}x", ratio <= MOST_ARENA


def rows(path, folder):
    model, bundled = wb.load(path), wb.load("fashion-mobilenetv2")
    pairs = {
        "dense": (model, wb.prune(model, 0.1).model),
        "80% to 90% zeros": (*(wb.prune(model, zeros, scope="layer").model for zeros in (0.8, 0.9)),),
        "bundled": (bundled, wb.prune(bundled, 0.1).model),
    }
    for name, pair in pairs.items():
        yield from mobilenet_rows(name, *pair, folder)

    record = wb.measure.compare_compiling(wb.zoo.gpt2(), ways=["early", "late", "onnxruntime"], folder=folder)
    print(record, file=sys.stderr)
    (late,) = (row for row in record.tables["phases"] if (row["way"], row["phase"]) == ("late", "compile"))
    figure = f"{late['peak_bytes'] / 1e6:.0f} MB, in {late['seconds']:.1f} s"
    met = late["peak_bytes"] < MOST_PEAK and not any(row.get("agrees") is False for row in record.tables["checks"])
    yield "Peak without constants, gpt2-large's shape", figure, f"{MOST_PEAK / 1e6:.0f} MB", met


def main(model, within):
    with scratch_folder(within) as folder:
        return print_targets(rows(model, folder))
