"""ViT-B/16 in float32, pruned, and in int8 and int4, beside ONNX Runtime and its own quantiser."""

import collections
import functools
import tempfile
import time
from pathlib import Path

import workbench as wb
from benchmarks._results import Results
from benchmarks._table import against, fastest, ms, size, target, with_interval
from tests.compress.peer import quantised_by_the_peer
from tests.helpers import reference
from workbench._timing import interleave, speedup
from workbench.measure._engines import open_engine
from workbench.measure._quality import accuracy, drift

VIT, SHAPES, SAMPLES = "google/vit-base-patch16-224", {"image": (1, 3, 224, 224)}, 64
SPARSE, SECONDS = "80% sparse", 60
INT4 = {"weights": "int4", "scales": "channel"}
SCHEMES = {
    "int8": {},
    "int4 weights": INT4 | {"activations": "int8"},
    "int4 throughout": INT4 | {"activations": "int4"},
}
MOST_POINTS_LOST = {"int8": 1, "int4 weights": 2}
FLOAT_PEER, OUR_FILE = "ONNX Runtime, float32", "ONNX Runtime on our int8"


def quality(results, ours, theirs, data, costs):
    """Gives each model's accuracy, which for those in `theirs` is in ONNX Runtime."""
    feeds, scores, caption = next(iter(data)), {}, f"Top-1 accuracy on {len(data)} images"
    exact = reference(ours["float32"], feeds)
    for name, model in ours.items():
        fn, expected = wb.compile(model, threads=2), reference(model, feeds)
        scores[name], apart = accuracy(fn, data), drift(fn.run(feeds), expected)
        most = 1e-4 if name in ("float32", SPARSE) else 1.5 * drift(expected, exact)
        results.check(apart <= most, f"{name}: the relative error, {apart:.2g}, is at most {most:.2g}")
        results.check(not fn.fallback_nodes, f"{name}: no node falls back")
        row = {"Model": f"Ours, {name}", "Top-1 (95% interval)": with_interval(scores[name]), "Target": "-"}
        if points := MOST_POINTS_LOST.get(name):
            is_close = scores[name]["accuracy"] >= scores["float32"]["accuracy"] - points / 100
            row["Target"] = target(f"Within {points} point{'s' * (points > 1)}", is_close)
        results.add(caption, row | costs[name])
    for name, model in theirs.items():
        if name != FLOAT_PEER:  # which the check above holds to our float32
            scores[name] = accuracy(open_engine("onnxruntime", model, SHAPES, 2, None), data)
            results.add(caption, {"Model": name, "Top-1 (95% interval)": with_interval(scores[name])})
    return {name: score["accuracy"] for name, score in scores.items()}


def speed(results, ours, theirs, feeds, threads):
    """Gives int8's rival, and its speed-up over that."""
    engines = {name: wb.compile(model, threads=threads) for name, model in ours.items()}
    for name, model in theirs.items():  # static shapes help its optimiser with some forms, and mislead it with others
        engines[name] = open_engine("onnxruntime", model, SHAPES, threads, None)
        engines[name, "any batch"] = open_engine("onnxruntime", model, {}, threads, None)
    times = interleave({name: functools.partial(engine.run, feeds) for name, engine in engines.items()}, SECONDS)
    times |= {name: fastest([times[name], times[name, "any batch"]]) for name in theirs}
    in_int8 = min((name for name in theirs if name != FLOAT_PEER), key=lambda name: times[name]["median_ms"])
    for name, rival, least in [
        ("float32", FLOAT_PEER, 0.9),
        (SPARSE, FLOAT_PEER, 2),
        ("int8", in_int8, 1.4),
        ("int4 weights", "int8", 1 / 1.1),
        ("int4 throughout", "int8", None),
    ]:
        row = {"Ours": name, "Threads": threads, "Our ms": ms(times[name])}
        row |= {"Baseline": rival if rival in theirs else f"Our {rival}", "Its ms": ms(times[rival])}
        results.add("Latency", row | against(speedup(times[name], times[rival]), least))
    row = {"Threads": threads} | {name: ms(times[name]) for name in theirs}
    results.add("ONNX Runtime's latency on each model, in ms", row)
    return in_int8, speedup(times["int8"], times[in_int8])


def measure(results, labels, folder):
    calibration, evaluation = (
        wb.zoo.pictures(labels, split=split, **wb.zoo.preprocessing(VIT)) for split in ("calibration", "evaluation")
    )
    calibration, ours = list(calibration)[:: len(calibration) // SAMPLES][:SAMPLES], {"float32": wb.load(VIT)}
    ours[SPARSE], costs, sizes = wb.prune(ours["float32"], 0.8).model, collections.defaultdict(dict), {}
    for name, options in SCHEMES.items():
        start = time.perf_counter()
        ours[name] = wb.quantize(ours["float32"], calibration=calibration, **options).model
        costs[name]["Quantising, s"] = f"{time.perf_counter() - start:.0f}"
    for name in ("float32", *SCHEMES):
        wb.save(ours[name], path := folder / f"{name}.onnx")
        sizes[name] = path.stat().st_size
        costs[name]["File"] = size(sizes[name])
    costs["int4 weights"]["File target"] = target("1/6 of float32", sizes["int4 weights"] <= sizes["float32"] / 6)
    theirs = {FLOAT_PEER: ours["float32"], OUR_FILE: ours["int8"]}
    for form in ("dynamic", "static"):
        theirs[f"ONNX Runtime, {form} int8"] = wb.load(
            quantised_by_the_peer(folder / "float32.onnx", form, calibration)
        )

    scores = quality(results, ours, theirs, evaluation, costs)
    rivals, speedups = zip(*(speed(results, ours, theirs, calibration[0], threads) for threads in (1, 2)), strict=True)
    rivals = {name: f"{scores[name]:.1%}" for name in rivals}
    figure = f"Top-1 {scores['int8']:.1%} against {' / '.join(rivals.values())} (float32: {scores['float32']:.1%})"
    results.headline("ViT-B/16, int8", " / ".join(rivals), speedups, figure)


def main(labels, folder):
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        measure(results := Results("quantisation"), labels, Path(temporary))
    yield results
