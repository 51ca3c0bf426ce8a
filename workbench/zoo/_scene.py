"""A small generated scene, as a depth sensor would sample it."""

from __future__ import annotations

import numpy as np

from workbench._errors import WorkbenchError, check_count


def scene(dimensions: int = 3, points: int = 20_000) -> np.ndarray:
    """Seeded points [point, axis] on the surfaces of a floor, a ball and a box, within the unit square or cube."""
    if dimensions not in (2, 3):
        raise WorkbenchError(f"A scene has 2 or 3 dimensions, not {dimensions!r}.")
    rng = np.random.default_rng(0)
    places = rng.random((check_count("points", points, 10**8), int(dimensions)))
    floor, ball, box = np.array_split(places, 3)  # views
    floor[:, -1] = 0.05
    ball[:] = rng.standard_normal(ball.shape)
    ball[:] = [0.3, 0.35, 0.3][-ball.shape[1] :] + 0.22 * ball / np.linalg.norm(ball, axis=1, keepdims=True)
    box[np.arange(len(box)), rng.integers(box.shape[1], size=len(box))] = rng.integers(2, size=len(box))
    box[:] = [0.55, 0.62, 0.05][-box.shape[1] :] + [0.35, 0.28, 0.7][-box.shape[1] :] * box
    return places.astype(np.float32)
