"""Accuracy and speed after retraining and after reconstruction. The pictures are those beside the MobileNetV2."""

import sys
import tempfile
import time
from pathlib import Path

import workbench as wb
from benchmarks._results import Results
from benchmarks._table import against, engine_times, ms, on, size, target, with_interval
from workbench._timing import speedup
from workbench.measure._process import free_memory, watch
from workbench.zoo._datasets import fashion_dataset
from workbench.zoo._fashion import read_split

RESNET, COST = "microsoft/resnet-50", "The cost of reconstructing"


def race(results, label, model, shape, least):
    """Gives the speed-ups at one thread and at two."""
    found, engines = [], ["workbench", "onnxruntime"]
    for threads in (1, 2):
        record = wb.measure.benchmark(model, {"image": shape}, threads=threads, engines=engines, seconds=5)
        ours, peer = rows = record.tables["engines"]
        found.append(speedup(ours, peer))
        results.check_engine(ours, f"{label}, batch {shape[0]}, {on(threads)}")
        row = {"Model": label, "Batch": shape[0], "Threads": threads} | engine_times(rows)
        results.add("Latency, with both engines on the pruned model", row | against(found[-1], least))
    return found


def scores(models, data):
    return wb.measure.compare_models({"": models}, data, seconds=1).tables["models"]


def add_accuracy(results, label, before, after, goal):
    row = {"Model": label, "Top-1 (95% interval)": with_interval(after), "Dense top-1": f"{before['accuracy']:.1%}"}
    results.add("Accuracy", row | {"Share kept": f"{after['accuracy'] / before['accuracy']:.1%}", "Target": goal})


def kept(results, label, dense, pruned, data, least):
    before, after = scores([dense, pruned], data)
    goal = target(f"Keeps {least:.0%}", after["accuracy"] / before["accuracy"] >= least)
    add_accuracy(results, label, before, after, goal)


def retrained(results, folder):
    label = "Bundled MobileNetV2, retrained to 90% sparsity"
    dense, sparse, narrow = (wb.load(f"fashion-mobilenetv2{suffix}") for suffix in ("", "-sparse", "-narrow"))
    before, after, rival = scores([dense, sparse, narrow], fashion_dataset(*read_split(folder, "t10k")))
    add_accuracy(
        results, label, before, after, target("Within 1 point", after["accuracy"] >= before["accuracy"] - 0.01)
    )
    add_accuracy(results, "Bundled MobileNetV2, dense and narrow", before, rival, "-")
    speedups = race(results, label, sparse, (1, 3, 64, 64), 1.5)
    race(results, label, sparse, (32, 3, 64, 64), 2)
    quality = f"Fashion-MNIST {after['accuracy']:.1%} (dense: {before['accuracy']:.1%})"
    results.headline(label, "ONNX Runtime", speedups, quality)

    fn, layers = wb.compile(sparse), wb.prune(sparse, 0).report.layers
    names = {fn._code.layers[layer.name].value.name for layer in layers}
    share = sum(s.size for s in fn.bundle.symbols if s.name in names) / sum(4 * layer.weights for layer in layers)
    row = {"Dense, ms": ms(before), "Dense and narrow, ms": ms(rival), "Sparse, ms": ms(after)}
    row |= {"Sparse layers' bytes, of the dense ones'": f"{share:.1%}", "Target": target("25%", share <= 0.25)}
    results.add("The three bundled models on our kernels, at batch 1 and 1 thread", row)


def from_the_command_line(mobilenet, output, *options):
    """Gives the seconds and the peak of a fresh process."""
    command = [sys.executable, "-m", "workbench", "prune", mobilenet, "-o", output, "--sparsity=0.5", *options]
    command += ["--calibration", mobilenet.with_name("labels.csv"), "--mean=0.5", "--std=0.5", "--resize=256"]
    trace = watch(command, free_memory(), log := output.with_name("log"))
    assert not trace.status, log.read_text()[-1000:]
    return trace.seconds, trace.peak


def reconstructed(results, mobilenet):
    label = "MobileNetV2, reconstructed at 50% sparsity"
    options = {"size": 224, "resize": 256, "mean": 0.5, "std": 0.5, "classes": 1000}
    evaluation = wb.zoo.pictures(mobilenet.with_name("labels.csv"), split="evaluation", **options)
    with tempfile.TemporaryDirectory() as folder:
        from_the_command_line(mobilenet, output := Path(folder, "m.onnx"), "--split=calibration")
        kept(results, label, wb.load(mobilenet), wb.load(output), evaluation, 0.9)
        seconds, peak = from_the_command_line(mobilenet, output)  # not scored: it has seen the evaluation pictures
    count = len(wb.zoo.pictures(mobilenet.with_name("labels.csv"), **options))
    row = {"Model": label, "Calibration images": count, "Time": f"{seconds:.0f} s", "Peak memory": size(peak)}
    results.add(COST, row | {"Target": target("180 s, 4 GB", seconds < 180 and peak < 4e9)})


def resnet(results, labels):
    label = "ResNet-50, reconstructed at 70% sparsity"
    calibration, evaluation = (
        wb.zoo.pictures(labels, split=split, **wb.zoo.preprocessing(RESNET)) for split in ("calibration", "evaluation")
    )
    dense, start = wb.load(RESNET), time.perf_counter()
    pruned = wb.prune(dense, 0.7, calibration=calibration, scope="speed").model
    took = time.perf_counter() - start
    results.add(COST, {"Model": label, "Calibration images": len(calibration), "Time": f"{took:.0f} s"})
    kept(results, label, dense, pruned, evaluation, 0.95)
    race(results, label, pruned, (1, 3, 224, 224), 1.3)


def main(mobilenet, fashion):
    retrained(results := Results("pruning"), fashion)
    reconstructed(results, mobilenet)
    resnet(results, mobilenet.with_name("labels.csv"))
    yield results
