"""A CSV of pictures and their labels, as spreadsheets and people write one."""

from __future__ import annotations

import csv
import io
import unicodedata
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from workbench._errors import WorkbenchError, check_choice
from workbench.zoo._preprocessing import SUFFIXES

_MOST_BYTES = 2**28
_LABEL_TITLES = ("label", "labels", "class", "class_id", "class_name", "category", "target")

Rows = list[tuple[int, list[str]]]  # with their line numbers


@dataclass(frozen=True)
class Entry:
    picture: Path
    label: str
    where: str  # for a message
    wanted: bool = True  # or else it is in another split, and only its label counts


def read_labels(path: Path, split: str | None) -> list[Entry]:
    """The pictures are in the column whose cells end in a picture's suffix. The header is the row above the first."""
    rows, column = _table(path)
    start = next(index for index, (_, cells) in enumerate(rows) if _is_picture(_cell(cells, column)))
    start = next((index + 1 for index in reversed(range(start)) if _is_header(rows[index][1])), start)
    header, body = rows[start - 1][1] if start else [], rows[start:]
    titles = list(map(_title, header))
    others = [index for index in range(len(body[0][1])) if index != column and any(_cell(c, index) for _, c in body)]
    others = [index for index in others if _cell(titles, index) != "split"]
    named = [titles.index(title) for title in _LABEL_TITLES if title in titles and titles.index(title) != column]
    if not named and len(others) != 1:
        raise WorkbenchError(f"Cannot tell which column of '{path}' has the labels. Put 'label' above it.")
    if named and titles.count(titles[named[0]]) > 1:
        raise WorkbenchError(f"'{path}' has two columns named '{header[named[0]]}'. Rename one.")
    column_of_labels = (named or others)[0]
    if not named and header and _could_be_data(header, column, column_of_labels, body):
        line = rows[start - 1][0]
        raise WorkbenchError(f"Line {line} of '{path}' names no picture. If it is a header, call its labels 'label'.")
    width, body = max(len(header), len(body[0][1])), [(line, cells) for line, cells in body if cells != header]
    wanted = [True] * len(body)
    if split is not None:
        if "split" not in titles:
            raise WorkbenchError(f"'{path}' has no column 'split'. Add one, or leave split= out.")
        splits = [_cell(cells, titles.index("split")).lower() for _, cells in body]
        check_choice("split", str(split).lower(), dict.fromkeys(splits))
        wanted = [own == str(split).lower() for own in splits]

    entries = []
    for (line, cells), is_wanted in zip(body, wanted, strict=True):
        name, label, where = _cell(cells, column), _cell(cells, column_of_labels), f"Line {line} of '{path}'"
        if not _is_picture(name):
            raise WorkbenchError(f"{where} names no picture: {name[:80]!r}. Remove the line.")
        if not label or any(cells[width:]):
            raise WorkbenchError(f"{where} has {'more cells than the others' if label else 'no label'}.")
        entries.append(Entry(_find(path.parent, name, where) if is_wanted else path, label, where, is_wanted))
    return entries


def _table(path: Path) -> tuple[Rows, int]:
    """The rows that are not empty, and the column of pictures. The separator is whichever finds the most of them."""
    text, found = _text(path), []
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader if "".join(cells).strip()]
        except csv.Error as error:
            raise WorkbenchError(f"Line {reader.line_num} of '{path}' is not CSV: {error}.") from error
        columns = [
            next((i for i, c in enumerate(cells) if _is_picture(c)), None) for _, cells in rows if len(cells) > 1
        ]
        if pictures := [column for column in columns if column is not None]:
            found.append((len(pictures), rows, pictures[0]))
    if not found:
        raise WorkbenchError(f"'{path}' has no row with both a picture's file name, such as cat.jpg, and a label.")
    return max(found, key=lambda each: each[0])[1:]


def _text(path: Path) -> str:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise WorkbenchError(f"'{path}' is past the limit of 256 MiB for a list of labels.")
        data = path.read_bytes()
        return data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig").rstrip("\x1a")
    except OSError as error:
        raise WorkbenchError(f"Cannot read '{path}': {error.strerror}.") from error
    except UnicodeError as error:
        raise WorkbenchError(f"'{path}' is not UTF-8 text. Save it as 'CSV UTF-8'.") from error


def _find(folder: Path, name: str, where: str) -> Path:
    """Windows writes backslashes, and macOS takes accents apart."""
    for spelling in (name, *(unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))):
        if "\0" not in spelling and len(spelling) < 250 and (folder / spelling).is_file():
            return folder / spelling
    raise WorkbenchError(f"{where} names the picture {name[:250]!r}, which does not exist. Paths start at '{folder}'.")


def _cell(cells: list[str], index: int) -> str:
    return cells[index] if index < len(cells) else ""


def _could_be_data(header: list[str], pictures: int, labels: int, body: Rows) -> bool:
    label, name = _cell(header, labels), _cell(header, pictures)
    known = label.isdigit() or any(_cell(cells, labels) == label for _, cells in body if cells != header)
    return bool(label) and (known or any(each in "./\\" or each.isdigit() for each in name))


def _is_header(cells: list[str]) -> bool:
    return len(cells) > 1 and any(_title(cell) in _LABEL_TITLES for cell in cells)


def _title(cell: str) -> str:
    return "_".join(cell.lower().split())


def _is_picture(cell: str) -> bool:
    return PurePosixPath(cell).suffix.lower() in SUFFIXES
