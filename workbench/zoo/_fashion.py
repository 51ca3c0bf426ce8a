"""Fashion-MNIST: its files, its classes, and how a picture becomes a model input."""

from __future__ import annotations

import gzip
from pathlib import Path

import numpy as np

from workbench._errors import WorkbenchError

CLASSES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
INPUT_SIZE = 64


def preprocess(pictures: np.ndarray) -> np.ndarray:
    """Grey uint8 [N,28,28] -> float32 [N,3,64,64]: bilinear, x/127.5 - 1, the same in each channel."""
    side = pictures.shape[-1]
    centres = np.clip((np.arange(INPUT_SIZE) + 0.5) * side / INPUT_SIZE - 0.5, 0, side - 1)
    enlarge = np.maximum(0, 1 - np.abs(centres[:, None] - np.arange(side))).astype(np.float32)
    large = enlarge @ (pictures.astype(np.float32) / 127.5 - 1) @ enlarge.T
    return np.repeat(large[:, None], 3, axis=1)


def read_split(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    """The pictures and labels of "train" or "t10k", from the publisher's IDX files."""
    return _read_idx(folder / f"{split}-images-idx3-ubyte.gz"), _read_idx(folder / f"{split}-labels-idx1-ubyte.gz")


def _read_idx(path: Path) -> np.ndarray:
    try:
        data = gzip.decompress(path.read_bytes())
        rank = data[3]
        return np.frombuffer(data, np.uint8, offset=4 + 4 * rank).reshape(np.frombuffer(data, ">u4", rank, offset=4))
    except (OSError, EOFError, IndexError, ValueError) as error:
        raise WorkbenchError(
            f"Cannot read Fashion-MNIST from '{path}': {error}. Debian's dataset-fashion-mnist package has the files."
        ) from error
