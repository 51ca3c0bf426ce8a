"""timm's networks in int8 at 224x224, beside ONNX Runtime and OpenVINO in float32 and in their own int8."""

import itertools
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import workbench as wb
from benchmarks._table import print_targets, spread
from workbench.measure._jobs import high_water_mark
from workbench.measure._summary import peaks

MOBILENET = "timm/mobilenetv2_100.ra_in1k"
# The model, its share of zeros, and at batch 1 the least speed-up over the fastest peer and the most points lost.
TARGETS = [
    (MOBILENET, 0, 1.3, 1),
    ("timm/mobilenetv3_small_100.lamb_in1k", 0, 1.3, 2),
    ("timm/resnet18.a1_in1k", 0, 1.0, 1),
    (MOBILENET, 0.8, 1.8, None),
]
ENGINES = {
    "workbench": "Ours",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "onnxruntime-int8": "ONNX Runtime int8",
    "openvino-int8": "OpenVINO int8",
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


def main(folder, match=""):
    print("Milliseconds for a batch, and in brackets top-1 on all the labelled pictures.\n")
    print(f"| Model | Batch | Threads | {' | '.join(ENGINES.values())} | Speed-up | Target | Points lost | Target |")
    print("|---" * 12 + "|")
    missed, profiles, originals = 0, {}, {}  # the peers quantise a model once
    for name, zeros, least, most in TARGETS:
        if match not in (label := name.removeprefix("timm/") + f", {zeros:.0%} zeros" * bool(zeros)):
            continue
        original, scores = originals.setdefault(name, wb.load(name)), None
        for batch, threads, record in measured(original, name, zeros, folder):
            rows = record.tables["engines"]
            profiles.setdefault(label, record)
            ours, scores = rows[0], scores or [100 * row["accuracy"] for row in rows]
            peer = max(row["speedup"] for row in rows[1:])  # all are over ONNX Runtime, round by round
            quartiles = [ours[f"speedup{key}"] / peer for key in ("_q1", "", "_q3")]
            lost = round(scores[1] - scores[0], 1)
            flaws = f"; {ours['fallback_nodes']} fallback nodes" * bool(ours["fallback_nodes"])
            flaws += "; outputs differ" * (not ours["agrees"])
            speed = verdict(batch == 1, f"{least}x", quartiles[1] >= least and not flaws)
            quality = verdict(batch == 1 and most is not None, most, most is None or lost <= most)
            missed += "MISSED" in speed + quality
            times = [f"{row['median_ms']:.2f} ({score:.1f})" for row, score in zip(rows, scores, strict=True)]
            cells = [label, batch, threads, *times, spread(quartiles) + flaws, speed, lost, quality]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print_layers(profiles)
    return missed + (
        print_cost(originals[MOBILENET], calibration_for(MOBILENET, folder)) if MOBILENET in originals else 0
    )


def print_layers(records):
    """At batch 1 with one thread. `wb.plots.layers` draws each layer of such a record."""
    print(
        "\n| Model | Kernel | Layers | Share of the time | Share of its peak: together, worst, best | Slowest layer |"
    )
    print("|---" * 6 + "|")
    for label, record in records.items():
        by_kernel = {}
        for row in record.tables["layers"]:
            by_kernel.setdefault(row["kernel"] if row["multiply_adds"] else "others", []).append(row)
        for kernel, rows in by_kernel.items():
            times, shares = ([row[key] or 0 for row in rows] for key in ("share_of_time", "share_of_peak"))
            of_peak = ", ".join(f"{x:.0%}" for x in (np.average(shares, weights=times), min(shares), max(shares)))
            cells = label, kernel, len(rows), f"{sum(times):.0%}", of_peak if any(shares) else "-", f"{max(times):.1%}"
            print(f"| {' | '.join(map(str, cells))} |")
    print(f"\nThe peak is {peaks(record.settings)}.\n" if records else "")


def cost_of_quantising(path, calibration):
    """Seconds, and the most bytes of this process."""
    model, start = wb.load(path), time.perf_counter()
    wb.quantize(model, calibration=calibration)
    return time.perf_counter() - start, high_water_mark(os.getpid())


def print_cost(original, calibration):
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        wb.save(original, path := Path(folder, "model.onnx"))
        seconds, most = pool.submit(cost_of_quantising, path, calibration).result()
    what = f"Quantising MobileNetV2 on {len(calibration)} pictures"
    rows = (
        (f"{what}, time", f"{seconds:.0f} s", "60 s", seconds < 60),
        ("Its process's peak memory", f"{most / 1e9:.2f} GB", "2 GB", most < 2e9),
    )
    return print_targets(rows)


def calibration_for(name, folder):
    return list(wb.zoo.pictures(folder / "unlabelled", **wb.zoo.preprocessing(name))[:SAMPLES])


def verdict(applies, target, met):
    return f"{target}{'' if met else ' MISSED'}" if applies else "-"
