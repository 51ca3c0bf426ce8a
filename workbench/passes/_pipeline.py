"""The passes by name, and `optimize`."""

from __future__ import annotations

from collections.abc import Iterable

from workbench._errors import check_choice, check_choices
from workbench.constants._pool import PIPELINES, Pool
from workbench.graph._model import Model, Result, check_model
from workbench.passes._common_subexpressions import COMMON_SUBEXPRESSIONS
from workbench.passes._dead_nodes import DEAD_NODES
from workbench.passes._driver import Pass, run_passes
from workbench.passes._fold_batch_norm import FOLD_BATCH_NORM
from workbench.passes._fold_bias import FOLD_BIAS
from workbench.passes._fold_constants import FOLD_CONSTANTS, FOLD_WEIGHTS
from workbench.passes._fold_gemm_scales import FOLD_GEMM_SCALES
from workbench.passes._fold_pad import FOLD_PAD
from workbench.passes._fold_sticks import FOLD_STICKS
from workbench.passes._identities import IDENTITIES
from workbench.passes._lower_to_sticks import CANCEL_STICKS, LOWER_TO_STICKS
from workbench.passes._pool import COLLECT_GARBAGE, SCRUB
from workbench.passes._report import OptimizeReport

_DEFAULT = (
    DEAD_NODES,
    IDENTITIES,
    FOLD_CONSTANTS,
    COMMON_SUBEXPRESSIONS,
    FOLD_PAD,
    FOLD_BIAS,
    FOLD_BATCH_NORM,
    COLLECT_GARBAGE,
)
_STICKIFY = (LOWER_TO_STICKS, CANCEL_STICKS, FOLD_STICKS)
_BY_NAME = {each.name: each for each in (*_DEFAULT, *_STICKIFY, SCRUB)}

# With the weights elided there is no garbage to speak of, so its pass makes way.
_FOR_COMPILING = {FOLD_CONSTANTS: FOLD_WEIGHTS, COLLECT_GARBAGE: FOLD_GEMM_SCALES}
COMPILE_PASSES = tuple(_FOR_COMPILING.get(each, each) for each in _DEFAULT)


def available(*, optional: bool = False) -> dict[str, str]:
    """Each pass's name and what it does, in the default order. With `optional`, also those that are off by default."""
    return {each.name: each.summary for each in (_BY_NAME.values() if optional else _DEFAULT)}


def optimize(
    model: Model,
    *,
    passes: Iterable[str] | None = None,
    disable: Iterable[str] | None = None,
    constants: str = "lazy",
    stickify: bool = False,
) -> Result[OptimizeReport]:
    """Run passes until none changes the graph: `passes` in the order given, or the default ones, less `disable`.

    constants: "lazy" computes a folded constant when it is read or saved, and "eager" at every step.
               "deferred" folds eagerly, but stickifies only while saving.
    stickify:  also lower the graph to the accelerator's format.
    """
    check_model(model)
    check_choice("pipeline", constants, PIPELINES)
    copy = model.to_ir()
    report = run_passes(copy, choose_passes(passes, disable, stickify), Pool(constants))
    return Result(Model(copy, model._label), report)


def choose_passes(passes: Iterable[str] | None, disable: Iterable[str] | None, stickify: bool) -> list[Pass]:
    names = check_choices("pass", available() if passes is None else passes, _BY_NAME)
    names += [each.name for each in _STICKIFY if stickify and each.name not in names]
    disabled = check_choices("pass", disable or (), _BY_NAME)
    return [_BY_NAME[name] for name in names if name not in disabled]
