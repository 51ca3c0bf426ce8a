"""The perplexity of quantised language models, beside ONNX Runtime's own int4: python -m benchmarks.language."""

import logging
import random
from pydoc_data.topics import topics

import workbench as wb
from benchmarks._table import print_targets
from benchmarks.defaults import LANGUAGE_MODELS

SCORED_TOPICS, WORDS, SCORED, CALIBRATED = ("execmodel", "objects", "import", "exceptions"), 128, 14, 36
WAYS = {
    "int8": {},
    "int4": {"weights": "int4"},
    "int4, dynamic int8 activations": {"weights": "int4", "activations": "int8", "dynamic": True},
}


def passages():
    """To calibrate on, and to score on, from Python's language reference. Some of its topics repeat others."""

    def cut(names):
        texts = (topics[name].split() for name in names)
        return [" ".join(words[at : at + WORDS]) for words in texts for at in range(0, len(words) - WORDS, WORDS)]

    scored = " ".join(word for name in SCORED_TOPICS for word in topics[name].split())
    others = [x for x in cut(sorted(topics.keys() - SCORED_TOPICS)) if x[:60] not in scored and x[-60:] not in scored]
    random.Random(0).shuffle(others)
    return others[:CALIBRATED], cut(SCORED_TOPICS)[:SCORED]


def peers_int4(model):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.disable(logging.INFO)  # a line for each node
    (quantiser := MatMulNBitsQuantizer(model.to_onnx(), block_size=32)).process()
    return wb.load(quantiser.model.model)


def rows(name=LANGUAGE_MODELS[0]):
    model = wb.load(name)
    calibration, scored = (wb.zoo.texts(model, each) for each in passages())
    yield f"Perplexity, {name}", f"{wb.measure.perplexity(model, scored):.2f}", "-", True
    yield "MatMulNBits", f"{(peer := wb.measure.perplexity(peers_int4(model), scored)):.2f}", "-", True
    for way, options in WAYS.items():
        blind, calibrated = (
            wb.measure.perplexity(wb.quantize(model, calibration=each, **options).model, scored)
            for each in (None, calibration)
        )
        yield way, f"{blind:.2f}; calibrated, {calibrated:.2f}", f"calibrated, {peer:.2f}", calibrated <= peer


if __name__ == "__main__":
    raise SystemExit(print_targets(rows()))
