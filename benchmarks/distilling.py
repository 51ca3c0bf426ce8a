"""How much accuracy `wb.retrain` keeps without labels, by the number of views that it is shown. Nothing is timed."""

import workbench as wb
from benchmarks.accelerating import MOBILENET, pictures
from workbench.compress._pool import Pool
from workbench.compress.distil._retrain import FITTED_FROM

SHARES, EPOCHS = (0.5, 0.7, 0.8), (2, 12)


def main(folder):
    dense, (unlabelled, unseen) = wb.load(MOBILENET), pictures(MOBILENET, folder)
    first = list(Pool(dense._ir.graph, unlabelled, "data")[:FITTED_FROM])  # what retraining starts with
    print("| Zeros | Views | Top-1 | Of the dense model's |\n|---|---|---|---|")
    for share in SHARES:
        for epochs in (0, *EPOCHS):
            if epochs:
                result = wb.retrain(dense, unlabelled, share, epochs=epochs)
            else:
                result = wb.prune(dense, share, calibration=first)
            before, after = wb.measure.compare_models({"": [dense, result.model]}, unseen, seconds=0.1).tables["models"]
            top = f"{after['accuracy']:.1%} ({after['accuracy_low']:.1%}-{after['accuracy_high']:.1%})"
            kept = f"{after['accuracy'] / before['accuracy']:.1%}"
            print(f"| {share:.0%} | {result.report.views or 0:,} | {top} | {kept} |", flush=True)
    return 0
