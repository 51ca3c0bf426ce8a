"""A user's own pictures: a plain folder, a folder for each class, or a CSV of labels."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from workbench._dataset import Dataset
from workbench._errors import WorkbenchError, check_count, listed
from workbench._files import StrPath, as_path
from workbench._progress import progress
from workbench.graph._permutations import CHANNELS_FIRST
from workbench.zoo._labels import Entry, read_labels
from workbench.zoo._preprocessing import SUFFIXES, Preprocessing, opened

MOST_CLASSES = 10**6
_NUMBER = re.compile(r"[-+]?[0-9]{1,18}(?:[.,][0-9]{0,20})?(?:[eE][-+]?[0-9]{1,2})?")


def pictures(
    source: StrPath,
    *,
    size: int | Sequence[int],
    mean: float | Sequence[float],
    std: float | Sequence[float],
    resize: int | str | None = None,
    resample: str = "bicubic",
    colours: str = "RGB",
    layout: str = CHANNELS_FIRST,
    input: str = "image",
    classes: int | Sequence[str] | None = None,
    split: str | None = None,
) -> Dataset:
    """The pictures of a folder, of its class subfolders, or of a CSV of file names and labels. They are read as needed.

    size:      of the model's input: a side, or a height and a width. The centre is cropped to that.
    mean, std: a value from 0 to 1 becomes (value - mean) / std. Each is one number, or one for each channel.
    resize:    the short side before cropping, or "stretch" not to crop. By default as little is cropped as can be.
    colours:   "RGB", "BGR" or "grey".
    input:     the name of the model's input.
    classes:   the model's, in its order, or how many it has. By default whole numbers are taken as they are, and
               names in sorted order.
    split:     only the rows of a CSV that have this in their column "split".
    """
    prepare, path = Preprocessing(size, mean, std, resize, resample, colours, layout), as_path(source)
    if split is not None and os.path.isdir(path):
        raise WorkbenchError(f"split= is for a CSV, and '{path}' is a folder.")
    entries = _in_folder(path, classes is not None) if os.path.isdir(path) else read_labels(path, split)
    labels, names = _numbered(entries, classes) if entries[0].label else (None, ())
    wanted = np.array([entry.wanted for entry in entries])
    paths = np.array([entry.picture for entry in entries], object)[wanted]
    for picture in progress("Checking pictures", paths):  # now, and not an hour into training
        with opened(picture):
            pass
    return Dataset(
        paths, None if labels is None else labels[wanted], names, lambda batch: {input: prepare(list(batch))}
    )


def _in_folder(folder: Path, known: bool) -> list[Entry]:
    """Unless the classes are `known`, an empty folder might be one, and leaving it out would renumber the rest."""

    def refuse(error: OSError) -> None:
        raise WorkbenchError(f"Cannot read '{error.filename}': {error.strerror}.") from error

    entries, seen = [], set()
    for root, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(os.path.realpath(root))
        folders[:] = sorted(f for f in folders if _is_visible(f) and os.path.realpath(Path(root, f)) not in seen)
        label = "".join(Path(root).relative_to(folder).parts[:1])
        names = sorted(name for name in files if _is_visible(name) and Path(name).suffix.lower() in SUFFIXES)
        entries += [Entry(Path(root, name), label, f"The folder '{folder / label}'") for name in names]
    if not entries:
        raise WorkbenchError(f"There are no pictures in '{folder}'.")
    if not entries[0].label and entries[-1].label:
        raise WorkbenchError(
            f"'{folder}' has pictures of its own, such as '{entries[0].picture.name}', beside class folders, such as "
            f"'{entries[-1].label}'. Move them into one, or out."
        )
    labels = {entry.label for entry in entries}
    empty = [
        each.name for each in folder.iterdir() if each.is_dir() and _is_visible(each.name) and each.name not in labels
    ]
    if entries[0].label and empty and not known:
        raise WorkbenchError(f"'{folder / min(empty)}' has no pictures. Remove it, or give classes= if it is one.")
    # Shuffled, always alike, so that a slice has every class.
    return [entries[i] for i in np.random.default_rng(0).permutation(len(entries))] if entries[0].label else entries


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _numbered(entries: list[Entry], classes: int | Sequence[str] | None) -> tuple[np.ndarray, tuple[str, ...]]:
    texts = [_plain(entry.label) for entry in entries]
    numbers = list(map(_whole_number, texts))
    if isinstance(classes, str) or not (classes is None or np.iterable(classes)):
        names = tuple(map(str, range(check_count("classes", classes, MOST_CLASSES))))
    elif classes is not None:
        names = tuple(_plain(str(name)) for name in classes)
    elif None not in numbers:
        names = tuple(map(str, range(min(max(n or 0 for n in numbers) + 1, MOST_CLASSES))))
    else:
        names = _names_in(texts, entries, numbers)
    places, labels = {name: place for place, name in enumerate(names)}, []
    for entry, text, number in zip(entries, texts, numbers, strict=True):
        if (label := places.get(text, number)) is None or not 0 <= label < len(names):
            raise WorkbenchError(f"{entry.where} has the label {text[:80]!r}, which is none of: {listed(names)}.")
        labels.append(label)
    return np.array(labels, np.int64), names


def _names_in(texts: list[str], entries: list[Entry], numbers: list[int | None]) -> tuple[str, ...]:
    """A slip in one label would add a class, and renumber the others."""
    spellings: dict[str, str] = {}
    mostly_numbers = numbers.count(None) <= len(numbers) / 2
    for entry, text, number in zip(entries, texts, numbers, strict=True):
        if (other := spellings.setdefault(re.sub(r"\W", "", text.casefold()) or text, text)) != text or (
            mostly_numbers and number is None
        ):
            like = f"an earlier one is {other[:80]!r}" if other != text else "most are whole numbers"
            raise WorkbenchError(f"{entry.where} has the label {text[:80]!r}, and {like}. Mend it, or give classes=.")
    return tuple(sorted(spellings.values()))


def _whole_number(text: str) -> int | None:
    """A spreadsheet may write 3 as 3,0 and NumPy as 3.0e+00."""
    number = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else 0.5
    return int(number) if number.is_integer() else None


def _plain(label: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", label).split())
