"""Makes the files in datasets/ from Fashion-MNIST: python -m workbench.zoo._recipe DATA -o OUT [--model NAME]"""

from __future__ import annotations

import argparse
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from workbench._dataset import Dataset, labels_of
from workbench._errors import WorkbenchError, check_choice, check_count, missing_extra
from workbench._files import write_files
from workbench.compress.distil._retrain import retrain
from workbench.graph._model import Model
from workbench.graph._session import open_session
from workbench.graph.io._save import save
from workbench.passes._pipeline import optimize
from workbench.zoo._datasets import FASHION_DATA, fashion_dataset
from workbench.zoo._fashion import CLASSES, read_split
from workbench.zoo._hub import need_transformers
from workbench.zoo._models import BUNDLED, FASHION_MODEL, NARROW_MODEL, SMALL_VIT, SPARSE_MODEL, halved, load_named

if TYPE_CHECKING:
    from workbench.zoo._mobilenet import MobileNetV2

_NARROW_WIDTH = 0.75  # as fast as the sparse model
_MORE_EPOCHS = 6  # for the two that start from the bundled dense model


def make_bundle(data: Path, out: Path, epochs: int | None = None, name: str = FASHION_MODEL) -> float:
    """Train, or resume from the checkpoint in `out`. Returns the saved model's accuracy on the whole test split."""
    check_choice("model", name, BUNDLED)
    if importlib.util.find_spec("torch") is None:
        raise missing_extra("PyTorch", "train")
    epochs = None if epochs is None else check_count("epochs", epochs)
    train, test = (fashion_dataset(*read_split(data, split)) for split in ("train", "t10k"))
    out.mkdir(parents=True, exist_ok=True)
    model = {SPARSE_MODEL: _sparse, SMALL_VIT: _transformer}.get(name, _dense)(name, train, epochs, out)
    save(model, out / f"{name}.onnx", sparse_weights=name == SPARSE_MODEL)
    samples = {
        "test_pictures": test.pictures[:1000],
        "test_labels": labels_of(test)[:1000].astype(np.uint8),
        "calibration_pictures": train.pictures[:500],
        "calibration_labels": labels_of(train)[:500].astype(np.uint8),
    }
    write_files({out / f"{FASHION_DATA}.npz": lambda file: np.savez_compressed(file, allow_pickle=False, **samples)})

    session, firsts = open_session(model, optimized=False), range(0, len(test), 100)
    scores = (session.run(test._batch(range(len(test))[first : first + 100]))["logits"] for first in firsts)
    return float(np.mean(np.concatenate([each.argmax(axis=1) for each in scores]) == test.labels))


def _sparse(name: str, data: Dataset, epochs: int | None, out: Path) -> Model:
    dense, epochs, checkpoint = load_named(FASHION_MODEL), epochs or _MORE_EPOCHS, out / f"{name}.npz"
    ways = ["shift", "mirror"]
    return halved(
        retrain(dense, data, 0.9, epochs=epochs, learning_rate=3e-3, augment=ways, checkpoint=checkpoint).model
    )


def _transformer(name: str, data: Dataset, epochs: int | None, out: Path) -> Model:
    need_transformers()
    import torch

    from workbench.zoo import _vit
    from workbench.zoo._training import Schedule, train

    schedule = Schedule(epochs or 8, batch=128, learning_rate=1e-3)
    torch.manual_seed(schedule.seed)
    train(network := _vit.small(), data.pictures, labels_of(data), schedule, out / f"{name}.pt")
    return halved(optimize(_vit.export(network, name), passes=["identities", "fold-constants"]).model)


def _dense(name: str, data: Dataset, epochs: int | None, out: Path) -> Model:
    import torch

    from workbench.zoo._export import export
    from workbench.zoo._mobilenet import MobileNetV2
    from workbench.zoo._training import Schedule, train

    narrow = name == NARROW_MODEL
    schedule = Schedule(epochs or (_MORE_EPOCHS if narrow else Schedule.epochs))
    torch.manual_seed(schedule.seed)
    network = MobileNetV2(len(CLASSES), _NARROW_WIDTH if narrow else 1)
    if narrow:
        _start_from(load_named(FASHION_MODEL), network)
    train(network, data.pictures, labels_of(data), schedule, out / f"{name}.pt")
    return export(network)


def _start_from(wide: Model, network: MobileNetV2) -> None:
    """Each tensor takes the first channels of the wider model's."""
    import torch

    parts = {"conv.weight": "weight", "norm.weight": "gain", "norm.bias": "shift"}
    parts |= {"norm.running_mean": "mean", "norm.running_var": "variance"}
    constants = wide.constants
    for key, tensor in network.state_dict().items():
        name = key.replace("blocks.", "block")
        for theirs, ours in parts.items():
            name = name.replace(theirs, ours)
        if tensor.ndim:
            array = constants[name].numpy().T if name == "classifier.weight" else constants[name].numpy()
            tensor.copy_(torch.tensor(array[tuple(map(slice, tensor.shape))]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with Fashion-MNIST's four .gz files")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a folder for the results and the checkpoint")
    parser.add_argument("--model", default=FASHION_MODEL, choices=BUNDLED)
    parser.add_argument("--epochs", type=int)
    arguments = parser.parse_args()
    try:
        print(f"Test accuracy: {make_bundle(arguments.data, arguments.output, arguments.epochs, arguments.model):.2%}")
    except WorkbenchError as error:
        sys.exit(f"error: {error}")
