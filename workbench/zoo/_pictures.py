"""A user's own pictures: a plain folder, a folder for each class, or a CSV of labels."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from workbench._dataset import Dataset
from workbench._errors import WorkbenchError, check_count, listed
from workbench._files import StrPath, as_path
from workbench._progress import progress
from workbench.graph._permutations import CHANNELS_FIRST
from workbench.zoo._folders import read_folder
from workbench.zoo._labels import Entry, read_labels
from workbench.zoo._preprocessing import Preprocessing, opened

MOST_CLASSES = 10**6
_NUMBER = re.compile(r"[-+]?[0-9]{1,18}(?:[.,][0-9]{0,20})?(?:[eE][-+]?[0-9]{1,2})?")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}[.,]000")
# What two spellings of one name differ in: spaces, quotes, a stop at the end, and what joins a word to a word or a
# number. Other signs mean something, as in A+ and A-, C and C#, or 1.5 and 15.
_SLIPS = re.compile(
    r"""[\s\x00"'`\u2018-\u201f\u200b-\u200f\ufeff]|(?<=\w)[.,;:!?]+$|(?<=[^\W\d])[-_.,\u2010-\u2015](?= ?\w)"""
)


def pictures(
    source: StrPath,
    *,
    size: int | Sequence[int],
    mean: float | Sequence[float],
    std: float | Sequence[float],
    resize: int | str | Sequence[int] | None = None,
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
    resize:    the short side before cropping, a height and a width, or "stretch" not to crop. By default as little is
               cropped as can be.
    colours:   "RGB", "BGR" or "grey".
    input:     the name of the model's input.
    classes:   the model's, in its order, or how many it has. By default whole numbers are taken as they are, and
               names in sorted order.
    split:     only this folder of several such as "train" and "val", or a CSV's rows with this in the column "split".
    """
    prepare, path = Preprocessing(size, mean, std, resize, resample, colours, layout), as_path(source)
    given = _given(classes)
    if os.path.isdir(path):
        entries = read_folder(path, split, () if isinstance(classes, int) else given or (), given is not None)
    else:
        entries = read_labels(path, split)
    labels, names, open_ended = _numbered(entries, given) if entries[0].label else (None, (), False)
    wanted = np.array([entry.wanted for entry in entries])
    paths = np.array([entry.picture for entry in entries], object)[wanted]
    for picture in progress("Checking pictures", paths):  # now, and not an hour into training
        with opened(picture):
            pass
    labels = None if labels is None else labels[wanted]
    return Dataset(paths, labels, names, lambda batch: {input: prepare(list(batch))}, open_ended)


def _given(classes: int | Sequence[str] | None) -> tuple[str, ...] | None:
    if classes is None:
        return None
    if isinstance(classes, str) or not np.iterable(classes):
        return tuple(map(str, range(check_count("classes", classes, MOST_CLASSES))))
    return tuple(_plain(str(name)) for name in classes)


def _numbered(entries: list[Entry], names: tuple[str, ...] | None) -> tuple[np.ndarray, tuple[str, ...], bool]:
    """The labels, the classes, and whether the model may have more."""
    texts = [_plain(entry.label) for entry in entries]
    numbers = list(map(_whole_number, texts))
    if any(map(str.isdecimal, texts)):  # beside 7, 1,000 may be a thousand as well as one
        numbers = [None if _THOUSANDS.fullmatch(text) else number for text, number in zip(texts, numbers, strict=True)]
    if open_ended := names is None and None not in numbers:
        names = tuple(map(str, range(min(max(n or 0 for n in numbers) + 1, MOST_CLASSES))))
    elif names is None:
        names = _names_in(texts, entries, numbers)
    places, repeats, labels = {name: place for place, name in enumerate(names)}, Counter(names), []
    for entry, text, number in zip(entries, texts, numbers, strict=True):
        if (label := places.get(text, number)) is None or not 0 <= label < len(names):
            raise _bad_label(entry, text, f"which is none of: {listed(names)}. Mend it, or name it in classes=")
        if repeats[text] > 1:
            raise _bad_label(entry, text, "which is the name of several classes. Give its number")
        labels.append(label)
    return np.array(labels, np.int64), names, open_ended


def _names_in(texts: list[str], entries: list[Entry], numbers: list[int | None]) -> tuple[str, ...]:
    """A slip in one label would add a class, and renumber the others."""
    spellings, names = dict[str, str](), set(texts)
    mostly_numbers = numbers.count(None) <= len(numbers) / 2
    is_alphabet = sum(len(name) == 1 and name.isupper() and name.lower() in names for name in names) > 2  # not y and n
    for entry, text, number in zip(entries, texts, numbers, strict=True):
        gist = text if is_alphabet and len(text) == 1 else _SLIPS.sub("", text.casefold()) or text
        if (other := spellings.setdefault(gist, text)) != text or (mostly_numbers and number is None):
            like = f"an earlier one is {other[:80]!r}" if other != text else "most are whole numbers"
            raise _bad_label(entry, text, f"and {like}. Mend it, or give classes=")
    return tuple(sorted(names))


def _bad_label(entry: Entry, text: str, why: str) -> WorkbenchError:
    return WorkbenchError(f"{entry.where} has the label {text[:80]!r}, {why}.")


def _whole_number(text: str) -> int | None:
    """A spreadsheet may write 3 as 3,0 and NumPy as 3.0e+00."""
    number = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else 0.5
    return int(number) if number.is_integer() else None


def _plain(label: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", label).split())
