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
from benchmarks._table import print_targets, spread
from workbench._timing import interleave, latency
from workbench.measure._decoding import step
from workbench.measure._jobs import high_water_mark

SMOLLM, PAST, STEPS = "hf://HuggingFaceTB/SmolLM2-135M-Instruct", 100, 100
SCORED_TOPICS, WORDS, SCORED, CALIBRATED = ("execmodel", "objects", "import", "exceptions"), 128, 14, 36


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


def speed(models, peer, gguf, scored, threads):
    functions = {name: wb.compile(model, threads=threads) for name, model in models.items()}
    caches = {name: function.cache() for name, function in functions.items()}
    caches["peer"] = PeersCache(peer, threads, scored[0])
    tokens, first = np.hstack([each["input_ids"] for each in scored]), functions["float32"]
    steps = [step(first, tokens, at) for at in range(PAST, PAST + STEPS)]
    for cache in caches.values():
        cache.run(step(first, tokens, 0, PAST))
    exact = decode(caches["float32"], steps)
    same = {name: np.mean(np.equal(decode(cache, steps), exact)) for name, cache in caches.items()}
    calls = {name: functools.partial(decode, cache, steps) for name, cache in caches.items()}
    turns = [(interleave(calls, 0.1), _llama.tokens_a_second(gguf, threads, PAST, STEPS)) for _ in range(3)]
    rounds, on = (
        {name: [x for own, _ in turns for x in own[name]] for name in calls},
        f"{threads} thread{'s' * (threads > 1)}",
    )
    for name in calls:
        row, target = latency(rounds[name], rounds["peer"]), 1.3 * (name == "int4")
        fallbacks = len(functions[name].fallback_nodes) if name in functions else 0
        figure = spread([row[key] for key in ("speedup_q1", "speedup", "speedup_q3")])
        figure += (
            f": {1e3 * STEPS / row['median_ms']:.0f} tokens a second; float32's choice {same[name]:.0%} of the time"
        )
        met = row["speedup"] >= target and not fallbacks
        yield f"{name}, {on}", f"{figure}; {fallbacks} fallback nodes", f"{target}x" if target else "-", met
    rates = [rate for _, rate in turns]
    yield f"llama.cpp, {on}", f"{np.median(rates):.0f} tokens a second ({min(rates):.0f}-{max(rates):.0f})", "-", True


def rows(folder):
    if not all(map(importlib.util.find_spec, ("onnxruntime_genai", "gguf"))) or not shutil.which("llama-bench"):
        yield "Decoding", "not run", "onnxruntime-genai, gguf and llama.cpp are installed", False
        return
    models = {"float32": (model := wb.load(SMOLLM))}
    for weights in ("int8", "int4"):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            seconds, peak = pool.submit(quantise, weights, path := folder / f"{weights}.onnx").result()
        models[weights], figure = (
            wb.load(path),
            f"{seconds:.0f} s, {peak / 1e9:.1f} GB; {path.stat().st_size / 1e6:.0f} MB",
        )
        yield f"Quantising to {weights}", figure, "300 s, 3 GB", seconds < 300 and peak < 3e9

    scored, peer = wb.zoo.texts(model, passages()[1]), built_by_the_peer(folder / "peer")
    models["the peer's file"] = wb.load(peer)
    theirs = [wb.measure.perplexity(each, scored) for each in (models["the peer's file"], with_float_head(model))]
    yield "Perplexity, the peer's int4", "{:.2f}; with a float head, {:.2f}".format(*theirs), "-", True
    for name, each in (models | {"int4, uncalibrated": wb.quantize(model, weights="int4").model}).items():
        score, most = wb.measure.perplexity(wb.compile(each, threads=2), scored), min(theirs) * (name == "int4")
        yield f"Perplexity, {name}", f"{score:.2f}", f"{most:.2f}" if most else "-", not most or score <= most
    gguf = _llama.write_gguf(SMOLLM, folder / "model.gguf")
    for threads in (1, 2):
        yield from speed(models, peer, gguf, scored, threads)


def main(folder):
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        return print_targets(rows(Path(temporary)))
