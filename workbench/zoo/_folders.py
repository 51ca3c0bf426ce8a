"""A folder of pictures: plain, with a folder for each class, or with one of those for each split."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import numpy as np

from workbench._errors import WorkbenchError, check_choice, listed
from workbench.zoo._labels import Entry
from workbench.zoo._preprocessing import SUFFIXES

_SPLIT = re.compile(
    r"(?<![a-z])(train|val|test|dev|eval|calib|pred|holdout)(?:ing|id|idation|uation|ration|val)?(?:set|data)?(?![a-z])"
)

Tree = dict[tuple[str, ...], list[Path]]  # each folder's own pictures, by the names that lead to it


def read_folder(folder: Path, split: str | None, names: Collection[str], known: bool) -> list[Entry]:
    """`names` are the classes', if they were given. Their number alone makes them `known`."""
    tree = _walk(folder)
    if not (places := [place for place, pictures in tree.items() if pictures]):
        raise WorkbenchError(f"There are no pictures in '{folder}'.")
    tops = dict.fromkeys(place[0] for place in places if place)
    if split is not None and not tops:
        raise WorkbenchError(f"split= is for a CSV, or for folders such as 'train' and 'val'. '{folder}' has none.")
    if tops and tree[()]:
        raise _mixed(tree[()][0], folder / min(tops))
    named = all(top in names for top in tops)
    depth = int(split is not None or (not named and _are_splits(tops)))  # of the class folders
    if split is not None:
        split = split if str(split) in tops else next((top for top in tops if top.lower() == str(split).lower()), split)
        check_choice("split", split, tops)
    if not depth and not named:
        _refuse_nested(folder, places)
    elif depth and not known:
        _refuse_stray(folder, places)

    entries = []
    for place in places:
        label, wanted = "".join(place[depth : depth + 1]), split in (None, *place[:1])
        if wanted or (label and not known):  # another split may have a class that this one lacks
            where = f"The folder '{folder.joinpath(*place[: depth + 1])}'"
            entries += [Entry(picture, label, where, wanted) for picture in tree[place]]
    bare, labelled = ([e for e in entries if e.wanted and bool(e.label) == has] for has in (False, True))
    if not labelled:
        return bare
    if bare:
        raise _mixed(bare[0].picture, labelled[0].picture.parent, ", or give split=" * (split is None))
    labels = {entry.label for entry in entries}
    for place in tree:  # an empty folder might be a class, and leaving it out would renumber the rest
        if len(place) == depth + 1 and place[-1] not in labels and (not depth or place[0] in tops) and not known:
            raise WorkbenchError(
                f"'{folder.joinpath(*place)}' has no pictures. Remove it, or give classes= if it is one."
            )
    # Shuffled, always alike, so that a slice has every class.
    return [entries[i] for i in np.random.default_rng(0).permutation(len(entries))]


def _walk(folder: Path) -> Tree:
    def refuse(error: OSError) -> None:
        raise WorkbenchError(f"Cannot read '{error.filename}': {error.strerror}.") from error

    tree, seen = Tree(), set()
    for root, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(os.path.realpath(root))
        place, visible = Path(root).relative_to(folder).parts, sorted(filter(_is_visible, folders))
        folders[:] = [name for name in visible if os.path.realpath(Path(root, name)) not in seen]
        tree |= {(*place, name): [] for name in visible}
        names = sorted(name for name in files if _is_visible(name) and Path(name).suffix.lower() in SUFFIXES)
        tree[place] = [Path(root, name) for name in names]
    return dict(sorted(tree.items()))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _are_splits(names: Collection[str]) -> bool:
    """Such as `train2017` and `val2017`, but not `freight train` and `steam train`."""
    words = {found[1] if (found := _SPLIT.search(name.lower())) else None for name in names}
    return None not in words and len(words) >= min(len(names), 2)


def _refuse_nested(folder: Path, places: list[tuple[str, ...]]) -> None:
    """A class may have folders of its own. But where there is just one class, or several have the same ones, those
    may well be the classes."""
    pairs, tops = {place[:2] for place in places if len(place) > 1}, sorted({place[0] for place in places})
    inner = Counter(name for _, name in sorted(pairs))
    if len(inner) > 1 and (len(tops) == 1 or (max(inner.values()) > 1 and not _are_splits(inner))):
        raise WorkbenchError(
            f"Cannot tell whether the classes in '{folder}' are {listed(tops, 3)}, or the folders in them, "
            f"{listed(inner, 3)}. Name the former in classes=, or choose one of them with split=."
        )


def _refuse_stray(folder: Path, places: list[tuple[str, ...]]) -> None:
    """Pictures without labels are often kept in `test/images`, which would add a class and renumber the others."""
    pairs = sorted({place[:2] for place in places if len(place) > 1})
    classes, splits = Counter(top for top, _ in pairs), Counter(name for _, name in pairs)
    for top, name in pairs:
        if classes[top] == splits[name] == 1 < max(classes.values()):
            raise WorkbenchError(f"No other split has the class of '{folder / top / name}'. Move it, or give classes=.")


def _mixed(picture: Path, other: Path, more: str = "") -> WorkbenchError:
    return WorkbenchError(
        f"'{picture.parent}' has pictures of its own, such as '{picture.name}', and others are in class folders, "
        f"such as '{other}'. Move them into one, or out{more}."
    )
