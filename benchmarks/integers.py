"""timm's networks in int8 at 224x224, beside ONNX Runtime and OpenVINO in float32 and in their own int8."""

import itertools

import workbench as wb
from benchmarks._table import spread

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
    """Each batch and thread count, with its engines' rows. Only the first has their accuracy."""
    options = wb.zoo.preprocessing(name)
    calibration = list(wb.zoo.pictures(folder / "unlabelled", **options)[:SAMPLES])
    data = wb.zoo.pictures(folder / "labels.csv", **options)
    pruned = wb.prune(original, zeros, pattern="int8").model if zeros else original
    model = wb.quantize(pruned, calibration=calibration).model
    peers = {"engines": ENGINES, "original": original, "calibration": calibration}
    for batch, threads in itertools.product(BATCHES, THREADS):
        shapes = {"image": (batch, 3, 224, 224)}
        record = wb.measure.benchmark(model, shapes, threads=threads, data=data, seconds=SECONDS, **peers)
        yield batch, threads, record.tables["engines"]
        data = None


def main(folder, match=""):
    print("Milliseconds for a batch, and in brackets top-1 on all the labelled pictures.\n")
    print(f"| Model | Batch | Threads | {' | '.join(ENGINES.values())} | Speed-up | Target | Points lost | Target |")
    print("|---" * 12 + "|")
    missed, originals = 0, {}  # the peers quantise a model once
    for name, zeros, least, most in TARGETS:
        if match not in (label := name.removeprefix("timm/") + f", {zeros:.0%} zeros" * bool(zeros)):
            continue
        original, scores = originals.setdefault(name, wb.load(name)), None
        for batch, threads, rows in measured(original, name, zeros, folder):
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
    return missed


def verdict(applies, target, met):
    return f"{target}{'' if met else ' MISSED'}" if applies else "-"
