"""The speed targets, on an ImageNet MobileNetV2 at 224x224 and batch 1."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import workbench as wb

SPEEDUPS = {0.0: 0.9, 0.8: 1.5, 0.9: 2.0}  # over ONNX Runtime, by the share of zeros
COMPILE_SECONDS = 3


def measure(model, threads, folder, options):
    """In a new process with no kernel cache, so that compiling starts cold."""
    record = Path(folder, "record.json")
    command = [sys.executable, "-m", "workbench", "bench", model, f"--threads={threads}", "-o", record, *options]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"WORKBENCH_CACHE_MB": "0"})
    return wb.measure.Record.load(record)


def main(model, options):
    dense = wb.load(model)
    print("| Zeros | Threads | Ours, ms | ONNX Runtime, ms | OpenVINO, ms | Speed-up | Target | Error | Compile, s |")
    print("|---" * 9 + "|")
    missed = 0
    for sparsity, target in SPEEDUPS.items():
        for threads in (1, 2):
            with tempfile.TemporaryDirectory() as folder:
                wb.save(wb.prune(dense, sparsity, layers="pointwise").model, path := Path(folder, "model.onnx"))
                record = measure(path, threads, folder, ["--seconds=10", *options])
            rows = {row["engine"]: row for row in record.tables["engines"]}
            ours = rows["workbench"]
            met = ours["speedup"] >= target and ours["setup_s"] < COMPILE_SECONDS and not ours["fallback_nodes"]
            missed += not met
            times = [
                f"{rows[e]['median_ms']:.2f}" if e in rows else "-" for e in ("workbench", "onnxruntime", "openvino")
            ]
            speedup = f"{ours['speedup']:.2f}x ({ours['speedup_q1']:.2f}-{ours['speedup_q3']:.2f})"
            cells = [f"{sparsity:.0%}", threads, *times, speedup, f"{target}x{'' if met else ' MISSED'}"]
            cells += [f"{ours['error']:.0e}", f"{ours['setup_s']:.1f}"]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print(record.machine, record.settings["isa"])
    return missed
