"""Choosing how far to prune each part of a network, for the least harm at a given cost."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

Costs = Mapping[str, float]  # by node: seconds, weights or multiply-adds
Settings = tuple[int, ...]  # of each dial


@dataclass(frozen=True)
class Dial:
    """One thing that can be pruned more or less. Its first setting prunes nothing."""

    harm: np.ndarray  # at each setting, the square of the outputs' drift. Those of several dials add up
    left: Mapping[str, np.ndarray]  # the share of each node's cost that stays. Those of several dials multiply


def cost_left(dials: Sequence[Dial], settings: Settings, costs: Costs) -> float:
    """As a share of the whole."""
    own = dict(costs)
    for dial, setting in zip(dials, settings, strict=True):
        own |= {name: own[name] * left[setting] for name, left in dial.left.items() if name in own}
    return sum(own.values()) / (sum(costs.values()) or 1)


def harm_of(dials: Sequence[Dial], settings: Settings) -> float:
    return float(sum(dial.harm[setting] for dial, setting in zip(dials, settings, strict=True)))


def cheaper_and_cheaper(dials: Sequence[Dial], costs: Costs) -> Iterator[Settings]:
    """From nothing pruned, it always turns the dial that harms least for what it saves.

    A dial may skip settings, as to the first sparsity at which a kernel gains. So it walks the lower convex hull of
    each, and where their costs are apart, no other settings are both cheaper and less harmful than one that it gives.
    """
    now, settings = np.array(list(costs.values()), float), [0] * len(dials)
    lefts = [np.stack([dial.left.get(name, np.ones(len(dial.harm))) for name in costs], 1) for dial in dials]
    while True:
        yield tuple(settings)
        moves = []
        for index, (dial, left, at) in enumerate(zip(dials, lefts, settings, strict=True)):
            saved = (1 - left[at + 1 :] / left[at]) @ now
            further = np.flatnonzero(saved > 1e-9 * now.sum())
            if further.size:
                prices = (dial.harm[at + 1 + further] - dial.harm[at]) / saved[further]
                moves.append((prices.min(), index, at + 1 + int(further[prices.argmin()])))
        if not moves:
            return
        _, index, setting = min(moves)
        now *= lefts[index][setting] / lefts[index][settings[index]]
        settings[index] = setting


def first_within(path: Sequence[Settings], dials: Sequence[Dial], costs: Costs, share: float) -> Settings:
    """That leaves no more than this share of the cost, or else the last."""
    return next((each for each in path if cost_left(dials, each, costs) <= share + 1e-9), path[-1])
