"""`wb.accelerate` on timm's networks and on MiniLM, with no labels, beside the peers. Each takes its `minutes`."""

import os
import random
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import workbench as wb
from benchmarks._table import print_targets, spread
from workbench.measure._jobs import high_water_mark

MOBILENET, MINILM = "timm/mobilenetv2_100.ra_in1k", "Xenova/all-MiniLM-L6-v2"
MODELS = [MOBILENET, "timm/mobilenetv3_small_100.lamb_in1k", "timm/resnet18.a1_in1k", MINILM]
POINTS, COSINE, TOKENS, PEERS_SAMPLES = 2, 0.98, 32, 200


def pictures(name, folder):
    """To learn from, and to score on."""
    return [wb.zoo.pictures(folder / each, **wb.zoo.preprocessing(name)) for each in ("unlabelled", "labels.csv")]


def paragraphs(model):
    """The beginnings of those of Python's language reference, which comes with Python."""
    texts = sorted({" ".join(each.split())[:400] for text in topics.values() for each in text.split("\n\n")})
    rows = [each for each in wb.zoo.texts(model, texts) if each["input_ids"].size >= TOKENS]
    cut = [{name: np.hstack([x[:, : TOKENS - 1], x[:, -1:]]) for name, x in each.items()} for each in rows]
    random.Random(0).shuffle(distinct := list({each["input_ids"].tobytes(): each for each in cut}.values()))
    return distinct[200:], distinct[:200]


def rows_for(name, folder, minutes):
    model = wb.load(name)
    unlabelled, unseen = paragraphs(model) if name == MINILM else pictures(name, folder)
    budget = {"agreement": COSINE} if name == MINILM else {"accuracy_loss": POINTS / 100}
    result = wb.accelerate(model, unlabelled, minutes=minutes, **budget)
    peak, kept = high_water_mark(os.getpid()), Path(tempfile.mkdtemp(prefix="accelerated-"))
    wb.save(result.model, kept / "model.onnx")
    print(f"{result}\n\nThe model and its record go to {kept}.\n", flush=True)
    record = wb.measure.frontier(result, unlabelled[:PEERS_SAMPLES], unseen, seconds=20)
    record.save(kept / "frontier.json")
    print(record, end="\n\n", flush=True)

    points, label = record.tables["points"], f"{name.split('/')[1]}, {minutes:g} minutes"
    ours = next(row for row in points if row["role"] == "chosen")
    peer = max(row["speedup"] for row in points if row["role"] == "original")
    quartiles = [ours[f"speedup{key}"] / peer for key in ("_q1", "", "_q3")]
    least = None if name != MOBILENET else 1.8 if minutes >= 120 else 1.5
    yield f"{label}: speed-up", spread(quartiles), f"{least}x" if least else "-", quartiles[1] >= (least or 0)
    if name == MINILM:
        yield f"{label}: mean cosine", f"{ours['agreement']:.4f}", COSINE, ours["agreement"] >= COSINE
    else:
        lost = round(100 * (points[0]["accuracy"] - ours["accuracy"]), 1)
        yield f"{label}: points lost", lost, POINTS, lost <= POINTS
    yield f"{label}: the process's peak so far", f"{peak / 1e9:.1f} GB", "4 GB", peak < 4e9


def main(folder, match, minutes):
    return print_targets([row for name in MODELS if match in name for row in rows_for(name, folder, minutes)])
