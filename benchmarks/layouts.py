"""The layout targets, on networks in the form that converters give them, at batch 1."""

import functools
import tempfile
from pathlib import Path

import onnx

import workbench as wb
from benchmarks._results import Results
from benchmarks._table import against, ms, on, ratio, target
from tests.converted import converted, resnet, unet
from tests.helpers import assert_same, feeds_for, reference
from workbench._timing import interleave, speedup
from workbench.measure._engines import open_engine

SECONDS = 12


def race(proto, threads, folder):
    """Each way's latency, and our report. "original" and "again" are both ONNX Runtime on the model as it came."""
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
    times = interleave({name: functools.partial(engine.run, feeds) for name, engine in engines.items()}, SECONDS)
    return times, engines["workbench"].report


def add_saved(results, times, threads):
    """ONNX Runtime may turn all three models into one graph, and then only noise tells them apart."""
    noise = speedup(times["again"], times["original"])
    # That interval adds the two spreads. They are independent, so the ratio's own quartile is nearer.
    least = min(1, noise.value - (noise.value - noise.low) / 2**0.5)
    ways = {
        "standard": "With standard operators",
        "last": "With channels-last operators",
        "again": "The original again",
    }
    for way, label in ways.items():
        found = speedup(times[way], times["original"])
        row = {
            "Saved model": label,
            "Threads": threads,
            "Its ms": ms(times[way]),
            "Original, ms": ms(times["original"]),
        }
        row["Speed-up"] = ratio(found)
        row["Target"] = "-" if way == "again" else target("1x, within noise", found.value >= least)
        results.add("MobileNetV2, optimised and saved, then run in ONNX Runtime", row)


def main(mobilenet):
    results = Results("layouts")
    networks = {"MobileNetV2": onnx.load(mobilenet), "ResNet-18 shape": resnet(), "U-Net shape": unet()}
    for name, original in networks.items():
        proto, has_targets = converted(original), name == "MobileNetV2"
        for threads in (1, 2):
            with tempfile.TemporaryDirectory() as folder:
                times, report = race(proto, threads, Path(folder))
            row = {"Network": name, "Threads": threads, "Ours, ms": ms(times["workbench"])}
            row["ONNX Runtime, ms"] = ms(times["original"])
            row |= against(speedup(times["workbench"], times["original"]), 1 if has_targets else None)
            row |= {f"Ours held to channels {end}, ms": ms(times[f"channels_{end}"]) for end in ("first", "last")}
            results.add("Latency", row)
            if has_targets:
                is_clean = not report.fallbacks and not report.transposes
                results.check(is_clean, f"{name}, {on(threads)}: no node falls back, and no Transpose runs")
                add_saved(results, times, threads)
    yield results
