"""timm's networks in float32 at 224x224 and batch 1, with their accuracy."""

import workbench as wb
from benchmarks._results import Results
from benchmarks._table import against, engine_times, error, fastest, on
from benchmarks.speed import FASTER_PEER
from workbench._timing import speedup

# Each with its least speed-up over the faster peer.
MODELS = {"MobileNetV3-small": ("timm/mobilenetv3_small_100.lamb_in1k", 1.2), "ResNet-18": ("timm/resnet18.a1_in1k", 1)}
ENGINES, SECONDS = ("workbench", "onnxruntime", "openvino"), 10


def main(labels):
    results = Results("networks")
    for label, (name, least) in MODELS.items():
        model, speedups = wb.load(name), []
        data = wb.zoo.pictures(labels, split="evaluation", **wb.zoo.preprocessing(name))
        for threads in (1, 2):
            record = wb.measure.benchmark(model, threads=threads, engines=ENGINES, data=data, seconds=SECONDS)
            ours, *peers = rows = record.tables["engines"]
            speedups.append(speedup(ours, fastest(peers)))
            results.check_engine(ours, f"{label}, {on(threads)}")
            right, peers_right = (f"{row['accuracy']:.1%}" for row in (ours, peers[0]))
            row = {"Model": label, "Threads": threads} | engine_times(rows) | against(speedups[-1], least)
            row |= {"Error": error(ours), "Top-1": right, "ONNX Runtime's top-1": peers_right}
            results.add(f"Latency, and top-1 accuracy on {len(data)} images", row)
        results.headline(f"{label}, float32", FASTER_PEER, speedups, f"Top-1 {right} against {peers_right}")
    yield results
