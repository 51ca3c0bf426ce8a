"""Accuracy and speed after retraining and after reconstruction. The pictures are those beside the MobileNetV2."""

import sys
import tempfile
import time
from pathlib import Path

import workbench as wb
from benchmarks._table import print_targets, spread
from workbench.measure._process import free_memory, watch
from workbench.zoo._datasets import fashion_dataset
from workbench.zoo._fashion import read_split

RESNET = "microsoft/resnet-50"


def speedup(what, model, shape, threads, target):
    engines = ["workbench", "onnxruntime"]
    ours, peer = wb.measure.benchmark(model, {"image": shape}, threads=threads, engines=engines, seconds=5).tables[
        "engines"
    ]
    figure = spread([ours[key] for key in ("speedup_q1", "speedup", "speedup_q3")])
    figure += f": {ours['median_ms']:.3g} ms against {peer['median_ms']:.3g} ms"
    met = ours["speedup"] >= target and ours["agrees"] and not ours["fallback_nodes"]
    return f"{what}, {threads} thread{'s' * (threads > 1)}", figure, f"{target}x", met


def scores(models, data):
    return wb.measure.compare_models({"": models}, data, seconds=1).tables["models"]


def kept(what, dense, pruned, data, target):
    before, after = scores([dense, pruned], data)
    share, interval = (
        after["accuracy"] / before["accuracy"],
        f"{after['accuracy_low']:.1%}-{after['accuracy_high']:.1%}",
    )
    figure = f"{share:.1%}: {after['accuracy']:.1%} ({interval}) against {before['accuracy']:.1%}"
    return f"{what}: accuracy kept", figure, f"{target:.0%}", share >= target


def retrained(folder):
    dense, sparse, narrow = (wb.load(f"fashion-mobilenetv2{suffix}") for suffix in ("", "-sparse", "-narrow"))
    before, after, rival = scores([dense, sparse, narrow], fashion_dataset(*read_split(folder, "t10k")))
    figure = f"{after['accuracy']:.2%} against {before['accuracy']:.2%}"
    yield "Bundled, 90% zeros: accuracy", figure, "within 1 point", after["accuracy"] >= before["accuracy"] - 0.01
    figure = f"{rival['accuracy']:.2%}, in {rival['median_ms'] / after['median_ms']:.2f} of its time"
    yield "The narrow dense model beside it", figure, "-", True
    for batch, target in ((1, 1.5), (32, 2)):
        for threads in (1, 2):
            yield speedup(f"Bundled, batch {batch}", sparse, (batch, 3, 64, 64), threads, target)
    fn, layers = wb.compile(sparse), wb.prune(sparse, 0).report.layers
    names = {fn._code.layers[layer.name].value.name for layer in layers}
    share = sum(s.size for s in fn.bundle.symbols if s.name in names) / sum(4 * layer.weights for layer in layers)
    yield "Bundled: its pruned layers' bytes, of the dense ones'", f"{share:.1%}", "25%", share <= 0.25


def from_the_command_line(mobilenet, output, *options):
    """Gives the seconds and the peak of a fresh process."""
    command = [sys.executable, "-m", "workbench", "prune", mobilenet, "-o", output, "--sparsity=0.5", *options]
    command += ["--calibration", mobilenet.with_name("labels.csv"), "--mean=0.5", "--std=0.5", "--resize=256"]
    trace = watch(command, free_memory(), log := output.with_name("log"))
    assert not trace.status, log.read_text()[-1000:]
    return trace.seconds, trace.peak


def reconstructed(mobilenet):
    options = {"size": 224, "resize": 256, "mean": 0.5, "std": 0.5, "classes": 1000}
    evaluation = wb.zoo.pictures(mobilenet.with_name("labels.csv"), split="evaluation", **options)
    with tempfile.TemporaryDirectory() as folder:
        from_the_command_line(mobilenet, output := Path(folder, "m.onnx"), "--split=calibration")
        yield kept("MobileNetV2, 50% zeros", wb.load(mobilenet), wb.load(output), evaluation, 0.9)
        seconds, peak = from_the_command_line(mobilenet, output)  # not scored: it has seen the evaluation pictures
    figure = f"{seconds:.0f} s, {peak / 1e9:.1f} GB"
    yield "Pruning it on 500 pictures", figure, "180 s, 4 GB", seconds < 180 and peak < 4e9


def resnet(labels):
    calibration, evaluation = (
        wb.zoo.pictures(labels, split=split, **wb.zoo.preprocessing(RESNET)) for split in ("calibration", "evaluation")
    )
    dense, start = wb.load(RESNET), time.perf_counter()
    pruned = wb.prune(dense, 0.7, calibration=calibration, scope="speed").model
    yield "Pruning ResNet-50", f"{time.perf_counter() - start:.0f} s", "-", True
    yield kept("ResNet-50, 70% zeros", dense, pruned, evaluation, 0.95)
    for threads in (1, 2):
        yield speedup("ResNet-50, 70% zeros", pruned, (1, 3, 224, 224), threads, 1.3)


def main(mobilenet, fashion):
    parts = retrained(fashion), reconstructed(mobilenet), resnet(mobilenet.with_name("labels.csv"))
    return print_targets(row for rows in parts for row in rows)
