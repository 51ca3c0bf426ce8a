"""The speed targets, on an ImageNet MobileNetV2 at 224x224 and batch 1."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import workbench as wb
from benchmarks._table import spread

SPEEDUPS = {0.0: 1.1, 0.8: 2.0, 0.9: 2.5}  # over the faster of ONNX Runtime and OpenVINO, by the share of zeros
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
                wb.save(
                    wb.prune(dense, sparsity, layers="pointwise", scope="layer").model,
                    path := Path(folder, "model.onnx"),
                )
                record = measure(path, threads, folder, ["--seconds=10", *options])
            rows = {row["engine"]: row for row in record.tables["engines"]}
            ours = rows["workbench"]
            peer = max(1, rows["openvino"]["speedup"])  # all are over ONNX Runtime, round by round
            quartiles = [ours[f"speedup{key}"] / peer for key in ("_q1", "", "_q3")]
            met = quartiles[1] >= target and ours["setup_s"] < COMPILE_SECONDS and not ours["fallback_nodes"]
            missed += not met
            times = [f"{rows[engine]['median_ms']:.2f}" for engine in ("workbench", "onnxruntime", "openvino")]
            cells = [f"{sparsity:.0%}", threads, *times, spread(quartiles), f"{target}x{'' if met else ' MISSED'}"]
            cells += [f"{ours['error']:.0e}", f"{ours['setup_s']:.1f}"]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print(record.machine, record.settings["isa"])
    return missed
