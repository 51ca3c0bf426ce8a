"""How much accuracy `wb.retrain` keeps without labels, by the number of views that it is shown. Nothing is timed."""

import workbench as wb
from benchmarks._results import Results
from benchmarks._table import with_interval
from benchmarks.accelerating import MOBILENET, pictures
from workbench.compress._pool import Pool
from workbench.compress.distil._retrain import FITTED_FROM

SHARES, EPOCHS = (0.5, 0.7, 0.8), (2, 12)


def main(folder):
    results = Results("distilling")
    dense, (unlabelled, unseen) = wb.load(MOBILENET), pictures(MOBILENET, folder)
    first = list(Pool(dense._ir.graph, unlabelled, "data")[:FITTED_FROM])  # what retraining starts with
    for share in SHARES:
        for epochs in (0, *EPOCHS):
            if epochs:
                result = wb.retrain(dense, unlabelled, share, epochs=epochs)
            else:
                result = wb.prune(dense, share, calibration=first)
            before, after = wb.measure.compare_models({"": [dense, result.model]}, unseen, seconds=0.1).tables["models"]
            row = {"Sparsity": f"{share:.0%}", "Augmented samples": f"{result.report.views or 0:,}"}
            row |= {"Top-1 (95% interval)": with_interval(after), "Dense top-1": f"{before['accuracy']:.1%}"}
            row["Share kept"] = f"{after['accuracy'] / before['accuracy']:.1%}"
            results.add(f"Top-1 accuracy on {len(unseen)} images", row)
    yield results
