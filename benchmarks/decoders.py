"""SmolLM2 a token at a time, beside ONNX Runtime's int4 and llama.cpp, with its perplexity and the cost of quantising.

The peers are not among the extras. Install onnxruntime-genai and gguf with pip, and build llama.cpp for this machine.
"""

import functools
import importlib.util
import logging
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import workbench as wb
from benchmarks import _llama
from benchmarks._results import Results
from benchmarks._table import against, on, size, target
from workbench._timing import interleave, speedup
from workbench.measure._decoding import step
from workbench.measure._jobs import high_water_mark

SMOLLM, PAST, STEPS = "hf://HuggingFaceTB/SmolLM2-135M-Instruct", 100, 100
SCORED_TOPICS, WORDS, SCORED, CALIBRATED = ("execmodel", "objects", "import", "exceptions"), 128, 14, 36
PEER, PEERS_FILE, SECONDS = "ONNX Runtime, int4", "Ours on ONNX Runtime's int4 file", 90
FLOAT, INT4 = "Ours, float32", "Ours, int4"


def passages():
    """To calibrate on, and to score on, from Python's language reference. Some of its topics repeat others."""

    def cut(names):
        texts = (topics[name].split() for name in names)
        return [" ".join(words[at : at + WORDS]) for words in texts for at in range(0, len(words) - WORDS, WORDS)]

    scored = " ".join(word for name in SCORED_TOPICS for word in topics[name].split())
    others = [x for x in cut(sorted(topics.keys() - SCORED_TOPICS)) if x[:60] not in scored and x[-60:] not in scored]
    random.Random(0).shuffle(others)
    return others[:CALIBRATED], cut(SCORED_TOPICS)[:SCORED]


def quantise(weights, path):
    """In a process of its own. Gives the seconds and the peak of memory."""
    model, start = wb.load(SMOLLM), time.perf_counter()
    wb.save(wb.quantize(model, weights=weights, calibration=wb.zoo.texts(model, passages()[0])).model, path)
    return time.perf_counter() - start, high_water_mark(os.getpid())


def with_float_head(model):
    """What the peer's quantiser makes of our export. It is its most accurate int4."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.disable(logging.INFO)  # a line for each node
    (quantiser := MatMulNBitsQuantizer(model.to_onnx(), block_size=32)).process()
    return wb.load(quantiser.model.model)


def built_by_the_peer(folder):
    """Its fastest: all in MatMulNBits with int8 arithmetic, and with fused attention and normalisations."""
    options = "-m", SMOLLM.removeprefix("hf://"), "-o", folder, "-c", folder / "cache", "-p", "int4", "-e", "cpu"
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", *options, "--extra_options", "hf_token=false"]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"})
    return folder / "model.onnx"


class PeersCache:
    """With each past and its present in one buffer, as ONNX Runtime GenAI has them."""

    def __init__(self, path, threads, like):
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = ort.InferenceSession(path, options)
        self._binding = self._session.io_binding()
        for name, empty in like.items():
            if name.startswith("past"):
                room = np.zeros((1, empty.shape[1], PAST + STEPS, empty.shape[3]), np.float32)
                self._binding.bind_ortvalue_input(name, shared := ort.OrtValue.ortvalue_from_numpy(room))
                self._binding.bind_ortvalue_output(name.replace("past_key_values", "present"), shared)

    def run(self, feeds):
        for name, array in feeds.items():
            self._binding.bind_cpu_input(name, array)
        self._binding.bind_output("logits")
        self._session.run_with_iobinding(self._binding)
        return {"logits": self._binding.get_outputs()[-1].numpy()}

    def rewind(self, _):
        """The mask says where it is."""


def decode(cache, steps):
    cache.rewind(PAST)
    return [cache.run(feeds)["logits"].argmax() for feeds in steps]


def speed(results, models, peer, gguf, scored, threads):
    """Gives the speed-up of our int4."""
    functions = {name: wb.compile(model, threads=threads) for name, model in models.items()}
    caches = {name: function.cache() for name, function in functions.items()}
    caches[PEER] = PeersCache(peer, threads, scored[0])
    tokens, first = np.hstack([each["input_ids"] for each in scored]), functions[FLOAT]
    steps = [step(first, tokens, at) for at in range(PAST, PAST + STEPS)]
    for cache in caches.values():
        cache.run(step(first, tokens, 0, PAST))
    exact = decode(caches[FLOAT], steps)
    same = {name: np.mean(np.equal(decode(cache, steps), exact)) for name, cache in caches.items()}
    calls = {name: functools.partial(decode, cache, steps) for name, cache in caches.items()}
    rates = [_llama.tokens_a_second(gguf, threads, PAST, STEPS)]
    times = interleave(calls, SECONDS)
    rates += [_llama.tokens_a_second(gguf, threads, PAST, STEPS) for _ in range(2)]
    for name, function in functions.items():
        results.check(not function.fallback_nodes, f"{name}, {on(threads)}: no node falls back")
    caption = "Decoding, with the speed-up over ONNX Runtime"
    for name, own in times.items():
        row = {"Engine": name, "Threads": threads, "Tokens a second": f"{1e3 * STEPS / own['median_ms']:.1f}"}
        row |= {} if name == PEER else against(speedup(own, times[PEER]), 1.3 if name == INT4 else None)
        results.add(caption, row | {"Picks float32's token": f"{same[name]:.0%}"})
    rate = f"{np.median(rates):.0f} ({min(rates):.0f}-{max(rates):.0f})"
    results.add(caption, {"Engine": "llama.cpp, Q4_0", "Threads": threads, "Tokens a second": rate})
    return speedup(times[INT4], times[PEER])


def measure(results, folder):
    models = {FLOAT: (model := wb.load(SMOLLM))}
    for weights in ("int8", "int4"):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            seconds, peak = pool.submit(quantise, weights, path := folder / f"{weights}.onnx").result()
        models[f"Ours, {weights}"] = wb.load(path)
        row = {"Weights": weights, "File": size(path.stat().st_size), "Time": f"{seconds:.0f} s"}
        row |= {"Peak memory": size(peak), "Target": target("300 s, 3 GB", seconds < 300 and peak < 3e9)}
        results.add("Quantising with calibration", row)

    scored, peer = wb.zoo.texts(model, passages()[1]), built_by_the_peer(folder / "peer")
    models[PEERS_FILE] = wb.load(peer)
    theirs = {PEER: models[PEERS_FILE], f"{PEER} with a float32 head": with_float_head(model)}
    scores = {name: wb.measure.perplexity(each, scored) for name, each in theirs.items()}
    most = min(scores.values())
    for name, each in (models | {f"{INT4} without calibration": wb.quantize(model, weights="int4").model}).items():
        scores[name] = wb.measure.perplexity(wb.compile(each, threads=2), scored)
    for name, score in scores.items():
        goal = target(f"At most {most:.2f}", score <= most) if name == INT4 else "-"
        results.add("Perplexity, where lower is better", {"Engine": name, "Perplexity": f"{score:.2f}", "Target": goal})

    gguf = _llama.write_gguf(SMOLLM, folder / "model.gguf")
    speedups = [speed(results, models, peer, gguf, scored, threads) for threads in (1, 2)]
    quality = f"Perplexity {scores[INT4]:.1f} against {scores[PEER]:.1f} (float32: {scores[FLOAT]:.1f})"
    results.headline("SmolLM2-135M decoding, int4", PEER, speedups, quality)


def main(folder):
    results = Results("decoders")
    is_ready = all(map(importlib.util.find_spec, ("onnxruntime_genai", "gguf"))) and shutil.which("llama-bench")
    results.check(is_ready, "onnxruntime-genai, gguf and llama.cpp are installed")
    if is_ready:
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            measure(results, Path(temporary))
    yield results
