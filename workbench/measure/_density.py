"""At which density a sparse matrix beats a dense one, in time and in memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from workbench import sparse
from workbench._errors import WorkbenchError, check_count, check_positive, is_share
from workbench._timing import interleave
from workbench.measure._machine import describe_machine
from workbench.measure._quality import compare
from workbench.measure._record import Record

_BLOCK, _MOST_SIDE = 4, 4096


def sweep_density(
    shape: Sequence[int] = (384, 64, 196),
    densities: Iterable[float] = (0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 1),
    *,
    seconds: float = 3.0,
) -> Record:
    """Time a random [m, k] matrix times a dense [k, n] one, for `shape` (m, k, n), on one thread: dense in NumPy, as
    CSR in scipy.sparse and in our kernel, and with its zeros in blocks of 4x1.

    A density is the share that is not zero.
    """
    from workbench.backends.cpu._target import host_target

    sizes = [check_count("Each size", size, _MOST_SIDE) for size in shape] if np.iterable(shape) else []
    if len(sizes) != 3 or sizes[0] % _BLOCK:
        raise WorkbenchError(f"shape is (m, k, n), with m a multiple of {_BLOCK}, not {shape!r}.")
    shares = list(densities) if np.iterable(densities) else []
    if not shares or not all(is_share(share) and share > 0 for share in shares):
        raise WorkbenchError(f"densities is a list of shares above 0 and up to 1, not {densities!r}.")
    (m, k, n), rng, seconds = sizes, np.random.default_rng(0), check_positive("seconds", seconds)
    x, full = rng.standard_normal((k, n), np.float32), rng.standard_normal((m, k), np.float32)
    rows: list[dict[str, Any]] = []
    calls: dict[int, Callable[[], np.ndarray]] = {}
    for share in shares:
        scattered = full * (rng.random((m, k)) < share)
        blocks = full * np.repeat(rng.random((m // _BLOCK, k)) < share, _BLOCK, 0)
        csr, bsr = sparse.csr(scattered), sparse.bsr(blocks, (_BLOCK, 1))
        for name, matrix, size, call in (
            ("numpy", scattered, scattered.nbytes, functools.partial(np.matmul, scattered, x)),
            ("scipy", scattered, csr.nbytes, functools.partial(csr.scipy().dot, x)),
            ("csr", scattered, csr.nbytes, functools.partial(sparse.csrmm, csr, x)),
            ("bsr", blocks, bsr.nbytes, functools.partial(sparse.csrmm, bsr, x)),
        ):
            calls[len(rows)] = call
            checked = compare({"y": call()}, {"y": matrix.astype(np.float64) @ x})
            rows.append({"density": float(share), "format": name, "bytes": size, **checked})
    with threadpool_limits(1):
        times = interleave(calls, seconds)
    settings = {
        "model": "a random matrix",
        "shapes": {"A": [m, k], "B": [k, n]},
        "threads": 1,
        "isa": host_target().isa,
    }
    tables = {"formats": [row | times[index] for index, row in enumerate(rows)]}
    return Record("density", describe_machine(), settings | {"seconds": seconds}, tables)
