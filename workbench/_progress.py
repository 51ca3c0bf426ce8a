"""Progress bars that appear only once the work has proved long, and leave nothing behind."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(description: str, items: Iterable[Any] | None = None, **options: Any) -> tqdm[Any]:
    stream = sys.stdout if "ipykernel" in sys.modules else sys.stderr  # a notebook paints stderr like an error
    return tqdm(items, description, file=stream, delay=2, leave=False, **options)
