"""MiniLM on texts of every length after one compile, beside ONNX Runtime."""

import itertools
import logging
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import workbench as wb
from benchmarks._table import print_targets, spread
from workbench._progress import progress
from workbench._timing import latency, wait_for_quiet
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
    """The seconds for all the texts, in each round. The engines take turns on a tenth of them."""
    seconds = {name: np.zeros((ROUNDS, 1)) for name in engines}
    for turn, (name, engine) in progress("Timing", list(itertools.product(range(10 * ROUNDS), engines.items()))):
        wait_for_quiet()
        engine.run(feeds[0])  # wakes its threads
        start = time.perf_counter()
        run_all(engine, feeds[turn % 10 :: 10])
        seconds[name][turn // 10] += time.perf_counter() - start
    return {name: list(own) for name, own in seconds.items()}


def cosine(found, exact):
    return np.mean([a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in zip(found, exact, strict=True)])


def rows(folder):
    model, given = wb.load(MINILM), wb.load(f"{MINILM}/onnx/model_quantized.onnx")
    feeds, fused = texts(model, 0), fused_by_the_peer(model, folder)
    int8 = wb.quantize(model, calibration=texts(model, 1)[:32]).model
    peers = {"float32": [model, fused[32]], "float16": [fused[16]], "int8": [given, fused[8]]}
    ours = {
        "float32": (model, "float32", 1.2),
        "float16": (fused[16], "float16", None),
        "80% zeros": (wb.prune(model, 0.8).model, "float32", None),
        "the hub's int8": (given, "int8", 1.2),
        "our int8": (int8, "int8", 1.2),
        "our int8, 80% zeros": (wb.prune(int8, 0.8, pattern="int8").model, "int8", None),
    }
    exact = run_all(open_engine("onnxruntime", model, {}, 2, None), feeds)
    for threads in THREADS:
        start, engines = time.perf_counter(), {"float32": wb.compile(model, threads=threads)}
        yield "Compiling float32", f"{time.perf_counter() - start:.1f} s", "-", True
        engines |= {name: wb.compile(each, threads=threads) for name, (each, *_) in ours.items() if name not in engines}
        for kind, own in peers.items():
            engines |= {(kind, at): open_engine("onnxruntime", x, {}, threads, None) for at, x in enumerate(own)}
        cosines = {name: cosine(run_all(engine, feeds), exact) for name, engine in engines.items()}
        rounds = in_turns(engines, feeds)
        for name, (_, kind, target) in ours.items():
            rival = min(((kind, at) for at in range(len(peers[kind]))), key=lambda key: np.median(rounds[key]))
            row, fallbacks = latency(rounds[name], rounds[rival]), len(engines[name].fallback_nodes)
            figure = spread([row[key] for key in ("speedup_q1", "speedup", "speedup_q3")])
            figure += f": {row['median_ms']:.0f} ms against {1e3 * np.median(rounds[rival]):.0f} ms; "
            figure += f"cosines {cosines[name]:.4f} and {cosines[rival]:.4f}; {fallbacks} fallback nodes"
            form = ", fused" * any(peers[kind][rival[1]] is each for each in fused.values())
            what = f"{name} over the peer's {kind}{form}, {threads} thread"
            met = row["speedup"] >= (target or 0) and not fallbacks and ("zeros" in name or cosines[name] > 0.98)
            yield what + "s" * (threads > 1), figure, f"{target}x" if target else "-", met


def main(folder):
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        return print_targets(rows(Path(temporary)))
