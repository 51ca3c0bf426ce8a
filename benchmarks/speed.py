"""The speed targets, on an ImageNet MobileNetV2 at 224x224 and batch 1."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import workbench as wb
from benchmarks._results import Results
from benchmarks._table import against, engine_times, error, fastest, kernel_shares, on, target
from workbench._timing import speedup
from workbench.measure._engines import open_engine
from workbench.measure._quality import accuracy
from workbench.measure._summary import peaks

SPEEDUPS = {0.0: 1.1, 0.8: 2.0, 0.9: 2.5}  # over the faster of ONNX Runtime and OpenVINO, by the share of zeros
COMPILE_SECONDS, SECONDS, PROFILED = 3, 10, (0.9, 1)
SCALING = {"mean": 0.5, "std": 0.5, "size": 224, "resize": 256}
FASTER_PEER = "The faster of ONNX Runtime and OpenVINO"


def measure(model, threads, folder, options):
    """In a new process with no kernel cache, so that compiling starts cold."""
    record = Path(folder, "record.json")
    command = [sys.executable, "-m", "workbench", "bench", model, f"--threads={threads}", "-o", record, *options]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"WORKBENCH_CACHE_MB": "0"})
    return wb.measure.Record.load(record)


def main(path, options):
    results, dense = Results("speed"), wb.load(path)
    data = wb.zoo.pictures(path.with_name("labels.csv"), split="evaluation", **SCALING)
    for sparsity, least in SPEEDUPS.items():
        model, speedups = wb.prune(dense, sparsity, layers="pointwise", scope="layer").model, []
        scored = wb.compile(model, threads=2), open_engine("onnxruntime", model, {}, 2, None)
        right, peers_right = (accuracy(engine, data)["accuracy"] for engine in scored)
        for threads in (1, 2):
            with tempfile.TemporaryDirectory() as folder:
                wb.save(model, file := Path(folder, "model.onnx"))
                record = measure(file, threads, folder, [f"--seconds={SECONDS}", *options])
            by_name = {row["engine"]: row for row in record.tables["engines"]}
            ours, *peers = rows = [by_name[name] for name in ("workbench", "onnxruntime", "openvino")]
            speedups.append(speedup(ours, fastest(peers)))
            results.check_engine(ours, f"{sparsity:.0%} sparsity, {on(threads)}")
            row = (
                {"Sparsity": f"{sparsity:.0%}", "Threads": threads} | engine_times(rows) | against(speedups[-1], least)
            )
            row["Error"], row["Top-1"] = error(ours), f"{right:.1%}"
            row["Cold compile, s"] = target(f"{ours['setup_s']:.1f}", ours["setup_s"] < COMPILE_SECONDS)
            results.add(f"Latency, and top-1 accuracy on {len(data)} images", row)
            if (sparsity, threads) == PROFILED:
                caption = f"Where the time goes at {sparsity:.0%} sparsity and {on(threads)}"
                for row in kernel_shares(record):
                    results.add(f"{caption}, against a measured peak of {peaks(record.settings)}", row)
        if not sparsity:
            quality = f"Top-1 {right:.1%} against {peers_right:.1%}"
            results.headline("MobileNetV2 (Google's), float32", FASTER_PEER, speedups, quality)
    yield results
