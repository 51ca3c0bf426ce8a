"""The passes by name, and `optimize`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from workbench._errors import check_choices
from workbench.graph._model import Model, Result, check_model
from workbench.passes._common_subexpressions import COMMON_SUBEXPRESSIONS, ShareResult
from workbench.passes._dead_nodes import DEAD_NODES
from workbench.passes._driver import run_passes
from workbench.passes._fold_batch_norm import FOLD_BATCH_NORM
from workbench.passes._fold_bias import FOLD_BIAS
from workbench.passes._fold_constants import FOLD_CONSTANTS, FOLD_WEIGHTS
from workbench.passes._fold_pad import FOLD_PAD
from workbench.passes._identities import IDENTITIES
from workbench.passes._report import OptimizeReport

_DEFAULT = (DEAD_NODES, IDENTITIES, FOLD_CONSTANTS, COMMON_SUBEXPRESSIONS, FOLD_PAD, FOLD_BIAS, FOLD_BATCH_NORM)
_BY_NAME = {each.name: each for each in _DEFAULT}

_FOR_COMPILING = {
    FOLD_CONSTANTS: FOLD_WEIGHTS,
    COMMON_SUBEXPRESSIONS: replace(COMMON_SUBEXPRESSIONS, rule=ShareResult(compare_floats=False)),
}
COMPILE_PASSES = tuple(_FOR_COMPILING.get(each, each) for each in _DEFAULT)


def available() -> dict[str, str]:
    """Each pass's name and what it does, in the default order."""
    return {each.name: each.summary for each in _DEFAULT}


def optimize(
    model: Model, *, passes: Iterable[str] | None = None, disable: Iterable[str] | None = None
) -> Result[OptimizeReport]:
    """Run passes until none changes the graph: `passes` in the order given, or all, less those in `disable`."""
    check_model(model)
    chosen = check_choices("pass", _BY_NAME if passes is None else passes, _BY_NAME)
    disabled = check_choices("pass", disable or (), _BY_NAME)
    copy = model.to_ir()
    report = run_passes(copy, [_BY_NAME[name] for name in chosen if name not in disabled])
    return Result(Model(copy, model._label), report)
