"""The targets for compiling without constants, on an ImageNet MobileNetV2 and on gpt2-large's shape."""

import json
import os
import subprocess
import sys

import workbench as wb
from benchmarks._results import Results
from benchmarks._table import from_runs, seconds, size, target
from tests.helpers import ROOT
from workbench._timing import speedup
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


def mobilenet(results, name, first, second, folder):
    for model, path in zip((first, second), paths := [folder / "first.onnx", folder / "second.onnx"], strict=True):
        wb.save(model, path)
    rounds = []
    for _ in range(ROUNDS):
        with scratch_folder(folder) as cache:
            rounds.append([*compile_and_swap(*paths, cache), compile_and_swap(*paths, cache)[0]])
    cold, swap, warm = from_runs(dict(enumerate(zip(*rounds, strict=True)))).values()
    share = speedup(cold, swap)  # the time of new weights, over that of a cold compile
    row = {"Model": name, "Cold compile, s": seconds(cold), "New weights, s": seconds(swap)}
    row["Their ratio"] = f"{share.value:.3f} ({share.low:.3f}-{share.high:.3f})"
    row |= {"Ratio target": target(MOST_SHARE, share.value <= MOST_SHARE), "Warm compile, s": seconds(warm)}
    row["Warm target"] = target(f"{MOST_WARM_SECONDS} s", warm["median_ms"] < 1e3 * MOST_WARM_SECONDS)
    results.add("Compiling, and loading new weights", row)

    bundle = wb.compile_without_constants(first).bundle
    excess = bundle.arena_bytes / bundle.peak_live_bytes
    row = {
        "Model": name,
        "Arena": f"{bundle.arena_bytes / 1e6:.2f} MB",
        "Over the peak of live bytes": f"{excess:.3f}x",
    }
    results.add("Memory for activations", row | {"Target": target(f"{MOST_ARENA}x", excess <= MOST_ARENA)})


def large(results, folder):
    ways = {"late": "Constants late", "early": "Constants early", "onnxruntime": "ONNX Runtime"}
    record = wb.measure.compare_compiling(wb.zoo.gpt2(), ways=list(ways), folder=folder)
    phases = {(row["way"], row["phase"]): row for row in record.tables["phases"]}
    results.check(("late", "compile") in phases, "gpt2-large's shape compiles without constants")
    for (way, phase), found in phases.items():
        row = {"Way": ways[way], "Phase": phase.capitalize(), "Seconds": f"{found['seconds']:.1f}"}
        row["Peak memory by its end"] = size(peak := found["peak_bytes"])
        row["Target"] = target(size(MOST_PEAK), peak < MOST_PEAK) if (way, phase) == ("late", "compile") else "-"
        results.add("A model of gpt2-large's shape, in one run of each way", row)
    for row in record.tables["checks"]:
        results.check(row.get("agrees") is not False, f"{ways[row['way']]}: the outputs agree with ONNX Runtime's")
        if row["reason"]:
            results.notes.append(f"{ways[row['way']]} did not finish: {row['reason']}")


def main(path, within):
    results, model, bundled = Results("compiling"), wb.load(path), wb.load("fashion-mobilenetv2")
    pairs = {
        "MobileNetV2": (model, wb.prune(model, 0.1).model),
        "MobileNetV2, 80% then 90% sparse": (*(wb.prune(model, zeros, scope="layer").model for zeros in (0.8, 0.9)),),
        "Bundled MobileNetV2": (bundled, wb.prune(bundled, 0.1).model),
    }
    with scratch_folder(within) as folder:
        for name, pair in pairs.items():
            mobilenet(results, name, *pair, folder)
        large(results, folder)
    yield results
