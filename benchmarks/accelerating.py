"""`wb.accelerate` on timm's networks, with no labels, beside the peers. Each model takes its `minutes`."""

import os
import tempfile
from pathlib import Path

import workbench as wb
from benchmarks._table import print_targets, spread
from workbench.measure._jobs import high_water_mark

MOBILENET = "timm/mobilenetv2_100.ra_in1k"
MODELS = [MOBILENET, "timm/mobilenetv3_small_100.lamb_in1k", "timm/resnet18.a1_in1k"]
POINTS, PEERS_SAMPLES = 2, 200


def rows_for(name, folder, minutes):
    options = wb.zoo.preprocessing(name)
    unlabelled, labelled = (wb.zoo.pictures(folder / each, **options) for each in ("unlabelled", "labels.csv"))
    result = wb.accelerate(wb.load(name), unlabelled, accuracy_loss=POINTS / 100, minutes=minutes)
    peak, kept = high_water_mark(os.getpid()), Path(tempfile.mkdtemp(prefix="accelerated-"))
    wb.save(result.model, kept / "model.onnx")
    print(f"{result}\n\nThe model and its record go to {kept}.\n", flush=True)
    record = wb.measure.frontier(result, unlabelled[:PEERS_SAMPLES], labelled, seconds=20)
    record.save(kept / "frontier.json")
    print(record, end="\n\n", flush=True)

    points, label = record.tables["points"], f"{name.removeprefix('timm/')}, {minutes:g} minutes"
    ours = next(row for row in points if row["role"] == "chosen")
    peer = max(row["speedup"] for row in points if row["role"] == "original")
    quartiles = [ours[f"speedup{key}"] / peer for key in ("_q1", "", "_q3")]
    least = None if name != MOBILENET else 1.8 if minutes >= 120 else 1.5
    lost = round(100 * (points[0]["accuracy"] - ours["accuracy"]), 1)
    return [
        (f"{label}: speed-up", spread(quartiles), f"{least}x" if least else "-", quartiles[1] >= (least or 0)),
        (f"{label}: points lost", lost, POINTS, lost <= POINTS),
        (f"{label}: the process's peak so far", f"{peak / 1e9:.1f} GB", "4 GB", peak < 4e9),
    ]


def main(folder, match, minutes):
    return print_targets([row for name in MODELS if match in name for row in rows_for(name, folder, minutes)])
