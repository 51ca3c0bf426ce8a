"""MiniLM on texts of every length after one compile, beside ONNX Runtime."""

import itertools
import logging
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import workbench as wb
from benchmarks._results import Results
from benchmarks._table import against, from_runs, on, seconds
from workbench._progress import progress
from workbench._timing import speedup, wait_for_quiet
from workbench.measure._engines import open_engine

MINILM, TEXTS, SHORTEST, LONGEST = "hf://Xenova/all-MiniLM-L6-v2", 200, 5, 256
ROUNDS, THREADS = 5, (1, 2)


def texts(model, seed):
    """Pieces of Python's language reference, with lengths spread evenly."""
    words, rng = " ".join(topics.values()).split(), np.random.default_rng(seed)
    starts, lengths = rng.integers(len(words) - LONGEST, size=TEXTS), np.linspace(SHORTEST, LONGEST, TEXTS).astype(int)
    whole = wb.zoo.texts(model, [" ".join(words[at : at + length]) for at, length in zip(starts, lengths, strict=True)])
    cut = [
        {k: np.hstack([x[:, : n - 1], x[:, -1:]]) for k, x in each.items()}
        for each, n in zip(whole, lengths, strict=True)
    ]
    return [cut[at] for at in rng.permutation(TEXTS)]


def fused_by_the_peer(model, folder):
    """By its transformer optimiser: in float32, in float16, and after its dynamic quantiser."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    logging.disable(logging.WARNING)
    wb.save(model, folder / "plain.onnx")
    (fused := optimize_model(str(folder / "plain.onnx"), "bert", opt_level=0)).save_model_to_file(
        str(folder / "32.onnx")
    )
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(folder / "32.onnx", folder / "8.onnx", per_channel=True, extra_options=options)
    fused.convert_float_to_float16(keep_io_types=True)
    fused.save_model_to_file(str(folder / "16.onnx"))
    return {bits: wb.load(folder / f"{bits}.onnx") for bits in (32, 16, 8)}


def run_all(engine, feeds):
    return [engine.run(each)["last_hidden_state"][0].mean(0) for each in feeds]


def in_turns(engines, feeds):
    """Each engine's latency for all the texts. In each round, the engines take turns on a tenth of them."""
    spent = {name: np.zeros(ROUNDS) for name in engines}
    for turn, (name, engine) in progress("Timing", list(itertools.product(range(10 * ROUNDS), engines.items()))):
        wait_for_quiet()
        engine.run(feeds[0])  # wakes its threads
        start = time.perf_counter()
        run_all(engine, feeds[turn % 10 :: 10])
        spent[name][turn // 10] += time.perf_counter() - start
    return from_runs(spent)


def cosine(found, exact):
    return np.mean([a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in zip(found, exact, strict=True)])


def measure(results, folder):
    model, given = wb.load(MINILM), wb.load(f"{MINILM}/onnx/model_quantized.onnx")
    feeds, fused = texts(model, 0), fused_by_the_peer(model, folder)
    int8 = wb.quantize(model, calibration=texts(model, 1)[:32]).model
    peers = {"float32": [model, fused[32]], "float16": [fused[16]], "int8": [given, fused[8]]}
    ours = {
        "float32": (model, "float32", 1.2),
        "float16": (fused[16], "float16", None),
        "float32, 80% sparse": (wb.prune(model, 0.8).model, "float32", None),
        "The hub's int8": (given, "int8", 1.2),
        "int8": (int8, "int8", 1.2),
        "int8, 80% sparse": (wb.prune(int8, 0.8, pattern="int8").model, "int8", None),
    }
    exact = run_all(open_engine("onnxruntime", model, {}, 2, None), feeds)
    headlines, compiling = {"float32": [], "int8": []}, []
    for threads in THREADS:
        start, engines = time.perf_counter(), {"float32": wb.compile(model, threads=threads)}
        compiling.append(time.perf_counter() - start)
        engines |= {name: wb.compile(each, threads=threads) for name, (each, *_) in ours.items() if name not in engines}
        for kind, own in peers.items():
            engines |= {(kind, at): open_engine("onnxruntime", x, {}, threads, None) for at, x in enumerate(own)}
        cosines = {name: cosine(run_all(engine, feeds), exact) for name, engine in engines.items()}
        times = in_turns(engines, feeds)
        for name, (_, kind, least) in ours.items():
            rival = min(((kind, at) for at in range(len(peers[kind]))), key=lambda key: times[key]["median_ms"])
            found, case = speedup(times[name], times[rival]), f"{name}, {on(threads)}"
            results.check(not engines[name].fallback_nodes, f"{case}: no node falls back")
            results.check("sparse" in name or cosines[name] > 0.98, f"{case}: the cosine is above 0.98")
            form = ", fused" * any(peers[kind][rival[1]] is each for each in fused.values())
            row = {"Ours": name, "Threads": threads, "Our seconds": seconds(times[name])}
            row |= {"ONNX Runtime's model": kind + form, "Its seconds": seconds(times[rival])} | against(found, least)
            row |= {"Our cosine": f"{cosines[name]:.3f}", "Its cosine": f"{cosines[rival]:.3f}"}
            results.add(f"Time for all {len(feeds)} texts", row)
            if name in headlines:
                headlines[name].append((found, f"{cosines[name]:.3f}", f"{cosines[rival]:.3f}"))
    results.notes.append(f"Compiling the float32 model took at most {max(compiling):.1f} s.")
    for name, found in headlines.items():
        speedups, own, theirs = zip(*found, strict=True)
        quality = f"Cosine to float32 {own[0]} against {' / '.join(dict.fromkeys(theirs))}"
        results.headline(f"MiniLM on texts of any length, {name}", f"ONNX Runtime, {name}", speedups, quality)


def main(folder):
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        measure(results := Results("encoders"), Path(temporary))
    yield results
