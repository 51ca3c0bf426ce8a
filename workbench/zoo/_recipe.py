"""Makes the files in datasets/ from Fashion-MNIST: python -m workbench.zoo._recipe DATA -o OUT"""

from __future__ import annotations

import argparse
import importlib.util
import sys
from pathlib import Path

import numpy as np

from workbench._errors import WorkbenchError, check_count, missing_extra
from workbench._files import write_files
from workbench.graph._save import save
from workbench.graph._session import open_session
from workbench.zoo._datasets import FASHION_DATA
from workbench.zoo._fashion import CLASSES, preprocess, read_split
from workbench.zoo._models import FASHION_MODEL


def make_bundle(data: Path, out: Path, epochs: int | None = None) -> float:
    """Train, or resume from the checkpoint in `out`. Returns the saved model's accuracy on the whole test split."""
    if importlib.util.find_spec("torch") is None:
        raise missing_extra("PyTorch", "train")
    import torch

    from workbench.zoo._export import export
    from workbench.zoo._mobilenet import MobileNetV2
    from workbench.zoo._training import Schedule, train

    schedule = Schedule() if epochs is None else Schedule(check_count("epochs", epochs))
    (pictures, labels), (test_pictures, test_labels) = read_split(data, "train"), read_split(data, "t10k")
    out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(schedule.seed)
    network = MobileNetV2(len(CLASSES))
    train(network, pictures, labels, schedule, out / "checkpoint.pt")

    model = export(network)
    save(model, out / f"{FASHION_MODEL}.onnx")
    samples = {
        "test_pictures": test_pictures[:1000],
        "test_labels": test_labels[:1000],
        "calibration_pictures": pictures[:500],
        "calibration_labels": labels[:500],
    }
    write_files({out / f"{FASHION_DATA}.npz": lambda file: np.savez_compressed(file, allow_pickle=False, **samples)})

    session = open_session(model, optimized=False)
    batches = (preprocess(test_pictures[first : first + 100]) for first in range(0, len(test_pictures), 100))
    answers = np.concatenate([session.run({"image": batch})["logits"].argmax(axis=1) for batch in batches])
    return float(np.mean(answers == test_labels))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with Fashion-MNIST's four .gz files")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a folder for the results and the checkpoint")
    parser.add_argument("--epochs", type=int)
    arguments = parser.parse_args()
    try:
        print(f"Test accuracy: {make_bundle(arguments.data, arguments.output, arguments.epochs):.2%}")
    except WorkbenchError as error:
        sys.exit(f"error: {error}")
