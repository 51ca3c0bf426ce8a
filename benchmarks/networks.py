"""timm's networks in float32 at 224x224 and batch 1, with their accuracy."""

import tempfile
from pathlib import Path

import workbench as wb
from benchmarks._table import spread

SPEEDUPS = {"mobilenetv3_small_100.lamb_in1k": 1.2, "resnet18.a1_in1k": 1.0}  # over the faster peer
ENGINES = ("workbench", "onnxruntime", "openvino")


def exported(name, folder):
    """By PyTorch's default exporter, with the options for its pictures."""
    import timm
    import torch

    network, path = timm.create_model(name, pretrained=True).eval(), Path(folder, f"{name}.onnx")
    torch.onnx.export(network, (torch.zeros(1, 3, 224, 224),), path, input_names=["image"], verbose=False)
    given = network.pretrained_cfg
    options = {"size": 224, "resize": int(224 / given["crop_pct"]), "resample": given["interpolation"]}
    return wb.load(path), options | {"mean": given["mean"], "std": given["std"]}


def main(labels):
    print("| Model | Threads | Ours, ms | ONNX Runtime, ms | OpenVINO, ms | Speed-up | Target | Error | Top-1 |")
    print("|---" * 9 + "|")
    missed = 0
    for name, target in SPEEDUPS.items():
        with tempfile.TemporaryDirectory() as folder:
            model, options = exported(name, folder)
            data = wb.zoo.pictures(labels, split="evaluation", **options)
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
