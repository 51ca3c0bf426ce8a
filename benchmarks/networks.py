"""timm's networks in float32 at 224x224 and batch 1, with their accuracy."""

import workbench as wb
from benchmarks._table import spread

SPEEDUPS = {"mobilenetv3_small_100.lamb_in1k": 1.2, "resnet18.a1_in1k": 1.0}  # over the faster peer
ENGINES = ("workbench", "onnxruntime", "openvino")


def main(labels):
    print("| Model | Threads | Ours, ms | ONNX Runtime, ms | OpenVINO, ms | Speed-up | Target | Error | Top-1 |")
    print("|---" * 9 + "|")
    missed = 0
    for name, target in SPEEDUPS.items():
        model = wb.load(f"timm/{name}")
        data = wb.zoo.pictures(labels, split="evaluation", **wb.zoo.preprocessing(f"timm/{name}"))
        for threads in (1, 2):
            record = wb.measure.benchmark(model, threads=threads, engines=ENGINES, data=data, seconds=10)
            ours, reference, other = rows = [{x["engine"]: x for x in record.tables["engines"]}[e] for e in ENGINES]
            peer = max(1, other["speedup"])  # all are over ONNX Runtime, round by round
            quartiles = [ours[f"speedup{key}"] / peer for key in ("_q1", "", "_q3")]
            met = quartiles[1] >= target and not ours["fallback_nodes"] and ours["error"] < 1e-4
            missed += not met
            cells = [name, threads, *(f"{row['median_ms']:.2f}" for row in rows), spread(quartiles)]
            cells += [f"{target}x{'' if met else ' MISSED'}", f"{ours['error']:.0e}"]
            cells += [f"{ours['accuracy']:.1%}; ONNX Runtime {reference['accuracy']:.1%}"]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return missed
