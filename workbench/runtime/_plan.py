"""The plan: sparse or dense, for each layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from workbench._errors import WorkbenchError, check_choice, is_share
from workbench.backends._backend import BreakEven, Choice
from workbench.graph._layers import BLOCKS, WORD, Layer, as_layer, as_matrix, as_quantised_layer
from workbench.graph._nodes import name_of
from workbench.runtime._weightless import Weightless


class Zeros(NamedTuple):
    share: float | None
    block: int = 1


Expected = Choice | Zeros | None  # of a layer: what was chosen for it before, or its zeros, or nothing
GivenPlan = Mapping[str, Choice | float]

# With fewer zeros than this, no sparse kernel is faster than its dense one, and its weights are larger too.
LEAST_ZEROS = 0.45


def expectations(plan: GivenPlan | None, graph: Weightless) -> Callable[[Layer], Expected]:
    """What a caller's plan says of a layer, or else what pruning recorded."""
    if plan is not None:
        _check_plan(plan, graph)

    def expect(layer: Layer) -> Expected:
        given = (plan or {}).get(layer.name, layer.recorded_zeros)
        return given if isinstance(given, Choice | None) else Zeros(float(given), layer.recorded_block)

    return expect


def zeros_in(layer: Layer, weight: np.ndarray) -> Zeros:
    """With the largest block of output channels whose zeros coincide, or nearly."""
    if not 0.2 <= (share := layer.share_of_zeros(weight)) < 1 or layer.is_quantised:
        return Zeros(share)
    used, block = as_matrix(weight, layer.output_axis) != 0, 1
    while 2 * block in BLOCKS and len(used) % 2 == 0:
        used = used[::2] | used[1::2]
        if 2 * block * np.count_nonzero(used) > 1.05 * (1 - share) * weight.size:
            break
        block *= 2
    return Zeros(share, block)


def _check_plan(plan: GivenPlan, graph: Weightless) -> None:
    if not isinstance(plan, Mapping):
        raise WorkbenchError(
            "plan gives each layer's share of zeros by its name, or is the report.layers of another function. "
            f"It is not a {type(plan).__name__}."
        )
    names = dict.fromkeys(name_of(x) for x in graph.model.graph.all_nodes() if as_layer(x) or as_quantised_layer(x))
    for name, given in plan.items():
        check_choice("layer", name, names)
        if not is_share(given) and not isinstance(given, Choice):
            raise WorkbenchError(f"The plan for '{name}' must be a share of zeros from 0 to 1, not {given!r}.")


def choose(layer: Layer, break_even: BreakEven, expected: Expected, sparse: bool | None) -> Choice:
    expected = expected or Zeros(None)
    threshold = break_even(expected.block)
    zeros, block = expected.zeros if isinstance(expected, Choice) else expected.share, expected.block
    if threshold is None:
        return Choice(False, zeros, f"there is no sparse kernel for this {layer.kind} layer")
    if threshold == 0:
        return Choice(True, zeros, "there is no dense kernel for so large a window", 0, block)
    if sparse is not None:
        return Choice(sparse, zeros, f"sparse={sparse} was asked for", 0, block)
    if isinstance(expected, Choice):
        return expected
    if zeros is None:
        return Choice(False, None, "no zeros were planned, or recorded by pruning")
    if threshold == 1:
        return Choice(False, zeros, "it is so small that the dense kernel wins whatever its zeros")
    reason = f"the sparse kernel wins from {threshold:.0%} zeros" + f", in blocks of {block}" * (block > 1)
    reason += f", in runs of {WORD} inputs" * layer.is_quantised
    wins = zeros >= threshold
    return Choice(wins, zeros, reason, wins * min(LEAST_ZEROS, threshold), block)
