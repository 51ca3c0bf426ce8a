"""ViT-B/16 in float32, pruned, and in int8 and int4, beside ONNX Runtime and its own quantiser."""

import functools
import tempfile
import time
from pathlib import Path

import workbench as wb
from benchmarks._table import print_targets, spread
from tests.compress.peer import quantised_by_the_peer
from tests.helpers import reference
from workbench._timing import interleave, latency
from workbench.measure._engines import open_engine
from workbench.measure._quality import accuracy, drift

VIT, SHAPES, SAMPLES = "google/vit-base-patch16-224", {"image": (1, 3, 224, 224)}, 64
SPARSE = "80% zeros"
INT4 = {"weights": "int4", "scales": "channel"}
SCHEMES = {"int8": {}, "int4": INT4 | {"activations": "int8"}, "int4 throughout": INT4 | {"activations": "int4"}}


def quality(models, sizes, data):
    feeds, scores = next(iter(data)), {}
    exact = reference(models["float32"], feeds)
    for name, model in models.items():
        if name.startswith("peer"):
            score = accuracy(open_engine("onnxruntime", model, SHAPES, 2, None), data)["accuracy"]
            yield f"Accuracy, {name}", f"{score:.1%}", "-", True
            continue
        fn, theirs = wb.compile(model, threads=2), reference(model, feeds)
        scores[name], apart = accuracy(fn, data)["accuracy"], drift(fn.run(feeds), theirs)
        loss = {"int8": 1, "int4": 2}.get(name)
        close = loss is None or scores[name] >= scores["float32"] - loss / 100
        yield f"Accuracy, {name}", f"{scores[name]:.1%}", f"within {loss} of float32" if loss else "-", close
        most = 1e-4 if name in ("float32", SPARSE) else 1.5 * drift(theirs, exact)
        figure = f"{apart:.2g}; {len(fn.fallback_nodes)} fallback nodes"
        yield f"Drift from the reference, {name}", figure, f"{most:.2g}; 0", apart <= most and not fn.fallback_nodes
    for name, most in (("int8", None), ("int4", 1 / 6)):
        share = sizes[name] / sizes["float32"]
        figure = f"{sizes[name] / 1e6:.1f} MB: 1/{1 / share:.1f} of float32"
        yield f"File, {name}", figure, "1/6" if most else "-", share <= (most or 1)


def speed(models, feeds, threads):
    ours = {
        name: wb.compile(model, threads=threads)
        for name, model in models.items()
        if name in ("float32", SPARSE, *SCHEMES)
    }
    theirs = {"peer, float32": models["float32"], "peer, our int8": models["int8"]}
    theirs |= {name: model for name, model in models.items() if name.startswith("peer")}
    engines = dict(ours)
    for name, model in theirs.items():  # static shapes help its optimiser with some forms, and mislead it with others
        engines[name] = open_engine("onnxruntime", model, SHAPES, threads, None)
        engines[f"{name}, any batch"] = open_engine("onnxruntime", model, {}, threads, None)
    times = interleave({name: functools.partial(engine.run, feeds) for name, engine in engines.items()}, 60)
    medians = {name: latency(rounds, None)["median_ms"] for name, rounds in times.items() if name not in ours}
    yield "The peer's times, ms", "; ".join(f"{name[6:]}: {ms:.0f}" for name, ms in medians.items()), "-", True

    def fastest(counts):
        return min(filter(counts, medians), key=medians.get)

    for name, rival, target in [
        ("float32", fastest(lambda name: "float32" in name), 0.9),
        (SPARSE, fastest(lambda name: "float32" in name), 2),
        ("int8", fastest(lambda name: "float32" not in name), 1.4),
        ("int4", "int8", 1 / 1.1),
        ("int4 throughout", "int8", None),
    ]:
        row, other = latency(times[name], times[rival]), latency(times[rival], None)
        figure = spread([row[key] for key in ("speedup_q1", "speedup", "speedup_q3")])
        figure += f": {row['median_ms']:.0f} ms against {other['median_ms']:.0f} ms"
        what = f"Speed, {name} over {rival}, {threads} thread{'s' * (threads > 1)}"
        yield what, figure, f"{target:.2g}x" if target else "-", row["speedup"] >= (target or 0)


def rows(labels, folder):
    calibration, evaluation = (
        wb.zoo.pictures(labels, split=split, **wb.zoo.preprocessing(VIT)) for split in ("calibration", "evaluation")
    )
    calibration, models = list(calibration)[:: len(calibration) // SAMPLES][:SAMPLES], {"float32": wb.load(VIT)}
    for name, options in SCHEMES.items():
        start = time.perf_counter()
        models[name] = wb.quantize(models["float32"], calibration=calibration, **options).model
        yield f"Quantising, {name}", f"{time.perf_counter() - start:.0f} s", "-", True
    models[SPARSE] = wb.prune(models["float32"], 0.8).model
    for name, model in models.items():
        wb.save(model, folder / f"{name}.onnx")
    sizes = {name: (folder / f"{name}.onnx").stat().st_size for name in models}
    for form in ("dynamic", "static"):
        models[f"peer, {form}"] = wb.load(quantised_by_the_peer(folder / "float32.onnx", form, calibration))
    yield from quality(models, sizes, evaluation)
    for threads in (1, 2):
        yield from speed(models, calibration[0], threads)


def main(labels, folder):
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        return print_targets(rows(labels, Path(temporary)))
