"""`wb.accelerate` on timm's networks and on MiniLM, with no labels, beside the peers. Each takes its `minutes`."""

import os
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import workbench as wb
from benchmarks._results import Results
from benchmarks._table import ENGINES, against, fastest, ms, ratio, size, target
from workbench._timing import speedup
from workbench.measure._jobs import high_water_mark

MOBILENET, MINILM = "timm/mobilenetv2_100.ra_in1k", "Xenova/all-MiniLM-L6-v2"
MODELS = {
    "MobileNetV2": MOBILENET,
    "MobileNetV3-small": "timm/mobilenetv3_small_100.lamb_in1k",
    "ResNet-18": "timm/resnet18.a1_in1k",
    "MiniLM": MINILM,
}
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


def search(name, folder, minutes):
    """In a process of its own. Gives the record of its frontier, and the peak of memory during the search."""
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
    return record, peak


def described(point):
    return ENGINES[point["engine"]] + ("" if point["role"] == "original" else f" on {point['what']}")


def report(label, minutes, record, peak):
    results, name, points = Results(f"accelerating-{label.lower()}"), MODELS[label], record.tables["points"]
    ours = next(row for row in points if row["role"] == "chosen")
    rival = fastest(row for row in points if row["role"] == "original")
    least = None if name != MOBILENET else 1.8 if minutes >= 120 else 1.5
    row = {"Model": label, "Ours, ms": ms(ours), "Fastest baseline": described(rival), "Its ms": ms(rival)}
    row |= against(found := speedup(ours, rival), least)
    if others := [each for each in points if each["engine"] != "workbench" and each["keeps_budget"]]:
        other = fastest(others)
        row |= {"Fastest within the budget": described(other), "That one's ms": ms(other)}
        row["Speed-up over that"] = ratio(speedup(ours, other))
    results.add("Latency at 1 thread", row)

    if name == MINILM:
        quality, goal = f"Mean cosine {ours['agreement']:.3f}", target(COSINE, ours["agreement"] >= COSINE)
    else:
        lost = round(100 * (points[0]["accuracy"] - ours["accuracy"]), 1)
        quality = f"Top-1 {ours['accuracy']:.1%}, from {points[0]['accuracy']:.1%}"
        goal = target(f"{POINTS} points lost", lost <= POINTS)
    row = {"Model": label, "Chosen": ours["what"], "Accuracy": quality, "Budget": goal}
    row |= {"Peak memory": size(peak), "Memory target": target("4 GB", peak < 4e9)}
    results.add(f"What a search of {minutes:g} minutes chose", row)
    if name == MOBILENET:
        quality = f"Top-1 {ours['accuracy']:.1%} against {rival['accuracy']:.1%} (float32: {points[0]['accuracy']:.1%})"
        results.headline(f"{label} after {minutes:g} minutes of `wb.accelerate`", described(rival), [found], quality)
    return results


def main(folder, match, minutes):
    for label, name in MODELS.items():
        if match in name or match in label:
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                record, peak = pool.submit(search, name, folder, minutes).result()
            yield report(label, minutes, record, peak)
