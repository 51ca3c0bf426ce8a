"""Configurations that are kept for comparison. A pin has the numbers and not the model, so it takes little memory."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from workbench.measure._configuration import Configuration
from workbench.measure._grid import finished
from workbench.measure._steps import Row
from workbench.widgets.explorer._definitions import Definition

_MOST_PINS = 24


@dataclass(frozen=True)
class Pin:
    configuration: Configuration
    definitions: Mapping[str, Definition]  # of the user's passes that are on
    digest: str | None  # of what those made. A pass may read what its definition does not show
    row: Row
    profile: Row

    def is_like(self, other: Pin) -> bool:
        return all(getattr(self, name) == getattr(other, name) for name in ("configuration", "definitions", "digest"))


def with_pin(pins: Sequence[Pin], new: Pin, most: int = _MOST_PINS) -> list[Pin]:
    """One configuration has one pin."""
    if any(map(new.is_like, pins)):
        return [new if new.is_like(pin) else pin for pin in pins]
    return [*pins, new][-most:]


def rows_of(pins: Sequence[Pin]) -> list[Row]:
    """No two have the same label."""
    versions = defaultdict[str, list[Definition]](list)
    for name, definition in (each for pin in pins for each in pin.definitions.items()):
        versions[name] += [definition] * (definition not in versions[name])
    rows, taken = [], Counter[str]()
    for pin in pins:
        row: dict[str, Any] = finished(pin.configuration, dict(pin.row))
        edited = [(name, versions[name].index(own) + 1) for name, own in pin.definitions.items() if versions[name][1:]]
        label = ", ".join([row["label"], *(f"version {number} of {name}" for name, number in edited)])
        taken[label] += 1
        rows.append(row | {"label": label + f" ({taken[label]})" * (taken[label] > 1)})
    return rows
