"""The plan: sparse or dense, for each layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from workbench._errors import WorkbenchError, check_choice, is_share
from workbench.backends._backend import Backend, Choice, Plan
from workbench.backends._partition import Part
from workbench.graph._layers import Layer, layers_of
from workbench.runtime._weightless import Weightless

Expected = Choice | float | None  # of a layer: what was chosen for it before, or its share of zeros, or nothing
GivenPlan = Mapping[str, Choice | float]

# With fewer zeros than this, no sparse kernel is faster than its dense one, and its weights are larger too.
LEAST_ZEROS = 0.45


def make_plan(parts: Sequence[Part], engine: Backend, expect: Callable[[Layer], Expected], sparse: bool | None) -> Plan:
    plan: dict[str, Choice] = {}
    for part in parts:
        if part.native:
            thresholds = engine.break_even(part)
            plan |= {x.name: _choose(x, expect(x), thresholds.get(x.name), sparse) for x in part.layers}
    return plan


def expectations(plan: GivenPlan | None, graph: Weightless) -> Callable[[Layer], Expected]:
    """What a caller's plan says of a layer, or else what pruning recorded."""
    if plan is not None:
        _check_plan(plan, graph)
    return lambda layer: (plan or {}).get(layer.name, layer.recorded_zeros)


def share_of_zeros(weight: np.ndarray) -> float:
    return int(np.count_nonzero(weight == 0)) / weight.size


def _check_plan(plan: GivenPlan, graph: Weightless) -> None:
    if not isinstance(plan, Mapping):
        raise WorkbenchError(
            "plan gives each layer's share of zeros by its name, or is the report.layers of another function. "
            f"It is not a {type(plan).__name__}."
        )
    names = dict.fromkeys(layer.name for layer in layers_of(graph.model))
    for name, given in plan.items():
        check_choice("layer", name, names)
        if not is_share(given) and not isinstance(given, Choice):
            raise WorkbenchError(f"The plan for '{name}' must be a share of zeros from 0 to 1, not {given!r}.")


def _choose(layer: Layer, expected: Expected, threshold: float | None, sparse: bool | None) -> Choice:
    zeros = expected.zeros if isinstance(expected, Choice) else None if expected is None else float(expected)
    if threshold is None:
        return Choice(False, zeros, f"there is no sparse kernel for this {layer.kind} layer")
    if sparse is not None:
        return Choice(sparse, zeros, f"sparse={sparse} was asked for")
    if isinstance(expected, Choice):
        return expected
    if zeros is None:
        return Choice(False, None, "no zeros were planned, or recorded by pruning")
    reason = f"the sparse kernel wins from {threshold:.0%} zeros"
    return Choice(True, zeros, reason, LEAST_ZEROS) if zeros >= threshold else Choice(False, zeros, reason)
