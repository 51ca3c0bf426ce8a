"""timm's networks in int8 at 224x224, beside ONNX Runtime and OpenVINO in float32 and in their own int8."""

import itertools
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import workbench as wb
from benchmarks._results import Results
from benchmarks._table import ENGINES, against, engine_times, fastest, kernel_shares, on, size, target
from workbench._timing import speedup
from workbench.measure._jobs import high_water_mark
from workbench.measure._summary import peaks

MOBILENET = "timm/mobilenetv2_100.ra_in1k"
# The model, its sparsity, and at batch 1 the least speed-up over the fastest peer and the most points lost.
TARGETS = {
    "MobileNetV2": (MOBILENET, 0, 1.3, 1),
    "MobileNetV3-small": ("timm/mobilenetv3_small_100.lamb_in1k", 0, 1.3, 2),
    "ResNet-18": ("timm/resnet18.a1_in1k", 0, 1.0, 1),
    "MobileNetV2, 80% sparse": (MOBILENET, 0.8, 1.8, None),
}
SAMPLES, SECONDS, BATCHES, THREADS = 200, 10, (1, 32), (1, 2)


def measured(original, name, zeros, folder):
    """Each batch and thread count, with its record. Only the first has their accuracy."""
    calibration, data = (
        calibration_for(name, folder),
        wb.zoo.pictures(folder / "labels.csv", **wb.zoo.preprocessing(name)),
    )
    pruned = wb.prune(original, zeros, pattern="int8").model if zeros else original
    model = wb.quantize(pruned, calibration=calibration).model
    peers = {"engines": ENGINES, "original": original, "calibration": calibration}
    for batch, threads in itertools.product(BATCHES, THREADS):
        shapes = {"image": (batch, 3, 224, 224)}
        record = wb.measure.benchmark(model, shapes, threads=threads, data=data, seconds=SECONDS, **peers)
        yield batch, threads, record
        data = None


def report(results, label, records, least, most):
    """`records` are by batch and threads."""
    speedups, rivals = [], {}
    scores = {row["engine"]: row["accuracy"] for row in records[1, 1].tables["engines"]}
    for (batch, threads), record in records.items():
        ours, *peers = rows = record.tables["engines"]
        found = speedup(ours, rival := fastest(peers))
        results.check_engine(ours, f"{label}, batch {batch}, {on(threads)}")
        row = {"Model": label, "Batch": batch, "Threads": threads} | engine_times(rows)
        results.add("Latency of a batch", row | against(found, least if batch == 1 else None))
        if batch == 1:
            speedups.append(found)
            rivals[ENGINES[rival["engine"]]] = f"{scores[rival['engine']]:.1%}"

    settings, lost = records[1, 1].settings, round(100 * (scores["onnxruntime"] - scores["workbench"]), 1)
    row = {"Model": label, "Original, float32": f"{scores['onnxruntime']:.1%}"}
    row |= {ENGINES[name]: f"{scores[name]:.1%}" for name in ("workbench", "onnxruntime-int8", "openvino-int8")}
    row |= {"Points we lose": f"{lost:z.1f}", "Target": "-" if most is None else target(most, lost <= most)}
    results.add(f"Top-1 accuracy on {settings['pictures']} images", row)
    for row in kernel_shares(records[1, 1]):
        results.add("Where the time goes at batch 1 and 1 thread", {"Model": label} | row)
    if most is not None:
        quality = f"Top-1 {scores['workbench']:.1%} against {' / '.join(rivals.values())}"
        results.headline(
            f"{label}, int8", " / ".join(rivals), speedups, f"{quality} (float32: {scores['onnxruntime']:.1%})"
        )


def main(folder, match=""):
    results, originals = Results("integers"), {}  # the peers quantise a model once
    for label, (name, zeros, least, most) in TARGETS.items():
        if match in name or match in label:
            original = originals.setdefault(name, wb.load(name))
            records = {(batch, threads): record for batch, threads, record in measured(original, name, zeros, folder)}
            report(results, label, records, least, most)
            results.notes = [f"The measured peak at 1 thread is {peaks(records[1, 1].settings)}."]
    if MOBILENET in originals:
        add_cost(results, originals[MOBILENET], calibration_for(MOBILENET, folder))
    yield results


def cost_of_quantising(path, calibration):
    """Seconds, and the most bytes of this process."""
    model, start = wb.load(path), time.perf_counter()
    wb.quantize(model, calibration=calibration)
    return time.perf_counter() - start, high_water_mark(os.getpid())


def add_cost(results, original, calibration):
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        wb.save(original, path := Path(folder, "model.onnx"))
        seconds, most = pool.submit(cost_of_quantising, path, calibration).result()
    row = {"Model": "MobileNetV2", "Time": f"{seconds:.0f} s", "Time target": target("60 s", seconds < 60)}
    row |= {"Peak memory": size(most), "Memory target": target("2 GB", most < 2e9)}
    results.add(f"Quantising on {len(calibration)} images", row)


def calibration_for(name, folder):
    return list(wb.zoo.pictures(folder / "unlabelled", **wb.zoo.preprocessing(name))[:SAMPLES])
