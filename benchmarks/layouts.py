"""The layout targets, on networks in the form that converters give them, at batch 1."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import onnx

import workbench as wb
from benchmarks._table import print_targets, spread
from tests.converted import converted, resnet, unet
from tests.helpers import assert_same, feeds_for, reference
from workbench._timing import interleave
from workbench.measure._engines import open_engine

SECONDS = 12


def race(proto, threads, folder):
    """Each way's median in ms, and the quartiles of its speed-up over ONNX Runtime on the model as it came."""
    model, feeds = wb.load(proto), feeds_for(proto, size=1)
    shapes, expected = {name: array.shape for name, array in feeds.items()}, reference(proto, feeds)
    ways = {"original": ("onnxruntime", model), "again": ("onnxruntime", model)}
    for name, layout in (("standard", None), ("last", "channels_last")):
        wb.save(wb.optimize(model, layout=layout).model, path := folder / f"{name}.onnx")
        ways[name] = "onnxruntime", wb.load(path)
    ways |= {name: (name, model) for name in ("workbench", "channels_first", "channels_last")}
    engines = {name: open_engine(*way, shapes, threads, None) for name, way in ways.items()}
    for engine in engines.values():
        assert_same(engine.run(feeds), expected, 1e-4)
    rounds = interleave({name: functools.partial(engine.run, feeds) for name, engine in engines.items()}, SECONDS)
    medians = {name: np.array([np.median(each) for each in own]) for name, own in rounds.items()}
    speedups = {name: np.percentile(medians["original"] / own, [25, 50, 75]) for name, own in medians.items()}
    return {name: 1e3 * np.median(own) for name, own in medians.items()}, speedups, engines["workbench"].report


def main(mobilenet):
    networks = {"MobileNetV2": onnx.load(mobilenet), "ResNet-18 shape": resnet(), "U-Net shape": unet()}
    rows = []
    print("| Network | Threads | ONNX Runtime, ms | Ours, ms | Channels first | Channels last | Speed-up |")
    print("|---" * 7 + "|")
    for name, original in networks.items():
        proto = converted(original)
        for threads in (1, 2):
            with tempfile.TemporaryDirectory() as folder:
                ms, speedups, report = race(proto, threads, Path(folder))
            times = " | ".join(f"{ms[way]:.2f}" for way in ("original", "workbench", "channels_first", "channels_last"))
            print(f"| {name} | {threads} | {times} | {spread(speedups['workbench'])} |", flush=True)
            if name != "MobileNetV2":
                continue
            where, clean = f"{threads} thread{'s' * (threads > 1)}", not report.fallbacks and not report.transposes
            rows.append(
                (f"Our backend, {where}", spread(speedups["workbench"]), "1x", speedups["workbench"][1] >= 1 and clean)
            )
            # ONNX Runtime may turn all three into one graph, and then only noise tells them apart.
            for way, label in (("standard", "with standard operators"), ("last", "channels-last")):
                met = speedups[way][1] >= min(1, speedups["again"][0])
                rows.append(
                    (f"Saved {label}, in ONNX Runtime, {where}", spread(speedups[way]), "1x, within noise", met)
                )
            rows.append((f"The original again, as the noise, {where}", spread(speedups["again"]), "-", True))
    print()
    return print_targets(rows)
