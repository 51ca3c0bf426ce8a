"""The weights that a user's pass reads while a model is compiled. Their values are then part of the code."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

import numpy as np

from workbench._errors import WorkbenchError
from workbench.constants._recipe import Recipe, from_array
from workbench.constants._storage import Elided, Reader
from workbench.constants._stream import flat_chunks


class Withheld(Elided):
    """A weight that was taken out for compiling."""

    def reader(self) -> Reader:
        raise WorkbenchError(f"Compiling has taken the weight '{self.name}' out. Read it with edit.constant(value).")


class Loan(dict[str, Recipe]):
    """It gives any of `weights`, and holds those that it has given."""

    def __init__(self, weights: Mapping[str, Recipe]) -> None:
        self._weights = weights

    def __missing__(self, name: str) -> Recipe:
        if name not in self._weights:
            raise WorkbenchError(
                f"For these shapes it reads the weight '{name}', which the function did not keep. Compile with shapes=."
            )
        return self.setdefault(name, self._weights[name])

    def digests(self) -> dict[str, str]:
        return {name: digest_of_values(weight) for name, weight in self.items()}

    def copies(self) -> dict[str, Recipe]:
        """They do not keep the model's memory or its files."""
        return {name: from_array(np.array(weight.evaluate())) for name, weight in self.items()}


def digest_of_values(weight: Recipe) -> str:
    """Saved functions hold it, so how it is made is part of that format."""
    digest = hashlib.sha256()
    for chunk in flat_chunks(weight):
        digest.update(chunk.tobytes())
    return digest.hexdigest()
