"""The one exception that input can cause, and the checks that many calls share."""

from __future__ import annotations

import contextlib
import difflib
import math
import numbers
from collections.abc import Collection, Iterable, Iterator
from typing import TypeGuard


class WorkbenchError(Exception):
    """Something is wrong with a file, a model, a feed or an option. The message names it and the way out."""


@contextlib.contextmanager
def bad_arguments(action: str) -> Iterator[None]:
    """For a block that does nothing but look at a caller's arguments."""
    try:
        yield
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        raise WorkbenchError(f"Cannot {action}: {error}.") from error


def check_choice(kind: str, name: object, choices: Collection[str]) -> None:
    if isinstance(name, str) and name in choices:
        return
    close = difflib.get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean '{close[0]}'?" if close else ""
    raise WorkbenchError(f"Unknown {kind} {name!r}.{hint} Choose from: {listed(choices)}.")


def check_choices(kind: str, names: Iterable[str], choices: Collection[str]) -> list[str]:
    """One name, or several."""
    given = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    for name in given:
        check_choice(kind, name, choices)
    return list(dict.fromkeys(map(str, given)))


def check_count(name: str, value: object, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise WorkbenchError(f"{name} must be a whole number from 1 up, not {value!r}.")
    if most is not None and int(value) > most:
        raise WorkbenchError(f"{name} is {value}; the limit is {most}.")
    return int(value)


def check_bytes(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 1 <= float(value) < math.inf:
        raise WorkbenchError(f"{name} must be a positive number of bytes, not {value!r}.")
    return int(float(value))


def check_positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise WorkbenchError(f"{name} must be a positive number, not {value!r}.")
    return float(value)


def is_share(value: object) -> TypeGuard[float]:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= float(value) <= 1


def listed(names: Collection[str], most: int = 12) -> str:
    shown = ", ".join(f"'{name}'" for name in list(names)[:most]) or "none"
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")


def in_short(text: object, most: int = 400) -> str:
    """What a library or a file said, on one line and with nothing that could drive a terminal."""
    return "".join(c if c.isprintable() else "?" for c in " ".join(str(text).split())[:most])


def missing_extra(package: str, extra: str) -> WorkbenchError:
    return WorkbenchError(
        f"This needs {package}, from the '{extra}' extra of onnx-workbench. "
        f'In the project\'s folder, run: pip install ".[{extra}]"'
    )
