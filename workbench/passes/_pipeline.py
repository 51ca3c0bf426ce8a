"""The passes by name, and `optimize`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from workbench._errors import WorkbenchError, check_choice, check_choices
from workbench.constants._pool import PIPELINES, Pool
from workbench.graph._model import Model, Result, check_model
from workbench.graph._permutations import CHANNELS_LAST, LAYOUTS
from workbench.graph._shapes import no_new_annotations
from workbench.passes._driver import Pass, run_passes
from workbench.passes._registry import BY_NAME, Options, configured
from workbench.passes._report import OptimizeReport
from workbench.passes.fused._expand import EXPAND_FUSED
from workbench.passes.layout._channel_axes import put_channels_last
from workbench.passes.layout._channels_last import CHANNELS_LAST_OPERATORS, STANDARD_OPERATORS
from workbench.passes.layout._dim_order import CONTIGUOUS_INSIDE, COPIES_TO_PERMUTES, SKIP_DIM_ORDER
from workbench.passes.layout._fold_transposes import (
    FOLD_INTO_BATCHED_MATMUL,
    FOLD_TRANSPOSES,
)
from workbench.passes.layout._merge_transposes import MERGE_TRANSPOSES
from workbench.passes.layout._move_transposes import MOVE_TO_ANY_FLAGS, MOVE_TRANSPOSES
from workbench.passes.rules._common_subexpressions import COMMON_SUBEXPRESSIONS
from workbench.passes.rules._dead_nodes import DEAD_NODES
from workbench.passes.rules._fold_batch_norm import FOLD_BATCH_NORM
from workbench.passes.rules._fold_bias import FOLD_BIAS
from workbench.passes.rules._fold_constants import FOLD_CONSTANTS
from workbench.passes.rules._fold_pad import FOLD_PAD
from workbench.passes.rules._fold_scale import FOLD_SCALE
from workbench.passes.rules._fold_sticks import FOLD_STICKS
from workbench.passes.rules._identities import IDENTITIES
from workbench.passes.rules._inline_branches import INLINE_BRANCHES
from workbench.passes.rules._legalise_tiles import LEGALISE_TILES
from workbench.passes.rules._lower_to_sticks import CANCEL_STICKS, LOWER_TO_STICKS
from workbench.passes.rules._pool import COLLECT_GARBAGE, SCRUB
from workbench.passes.rules._recognise_quantise import RECOGNISE_QUANTISE
from workbench.passes.rules._simplify_shapes import SIMPLIFY_SHAPES

_DEFAULT = (
    DEAD_NODES,
    STANDARD_OPERATORS,
    IDENTITIES,
    FOLD_CONSTANTS,
    SIMPLIFY_SHAPES,
    INLINE_BRANCHES,
    MERGE_TRANSPOSES,
    MOVE_TRANSPOSES,
    FOLD_TRANSPOSES,
    COMMON_SUBEXPRESSIONS,
    FOLD_PAD,
    FOLD_SCALE,
    FOLD_BIAS,
    FOLD_BATCH_NORM,
    RECOGNISE_QUANTISE,
    COLLECT_GARBAGE,
)
LAYOUT_PASSES = (CONTIGUOUS_INSIDE, COPIES_TO_PERMUTES, CHANNELS_LAST_OPERATORS, FOLD_INTO_BATCHED_MATMUL)
STICK_PASSES = (LOWER_TO_STICKS, CANCEL_STICKS, FOLD_STICKS)
_OPTIONAL = (*LAYOUT_PASSES, SKIP_DIM_ORDER, EXPAND_FUSED, LEGALISE_TILES, *STICK_PASSES, SCRUB)
BY_NAME.update({each.name: each for each in (*_DEFAULT, *_OPTIONAL)})


def available(*, optional: bool = False) -> dict[str, str]:
    """Each pass's name and what it does, in the default order. With `optional`, also those that are off by default."""
    return {each.name: each.summary for each in (BY_NAME.values() if optional else _DEFAULT)}


def optimize(
    model: Model,
    *,
    passes: Iterable[str] | None = None,
    disable: Iterable[str] | None = None,
    options: Options | None = None,
    layout: str | None = None,
    channels_last_inputs: bool | Iterable[str] = False,
    constants: str = "lazy",
    stickify: bool = False,
) -> Result[OptimizeReport]:
    """Run passes until none changes the graph: `passes` in the order given, or the default ones, less `disable`.

    options:   values for the passes' options, such as {"legalise-tiles": {"limit": 8}}.
    layout:    "channels_last" also lowers to channels-last operators, whose definitions the model carries.
    channels_last_inputs: change the shapes of these inputs, or of all that have channels, to N, H, W, C.
    constants: "lazy" computes a folded constant when it is read or saved, and "eager" at every step.
               "deferred" folds eagerly, but stickifies only while saving.
    stickify:  also lower the graph to the accelerator's format.
    """
    check_model(model)
    check_choice("pipeline", constants, PIPELINES)
    chosen = choose_passes(passes, disable, stickify, layout, options)
    if channels_last_inputs is not False and channels_last_inputs is not None:
        put_channels_last(copy := model.to_ir(), channels_last_inputs)
        model = Model(copy, model._label)
    return after_passes(model, chosen, Pool(constants))


def after_passes(model: Model, passes: Sequence[Pass], pool: Pool | None = None) -> Result[OptimizeReport]:
    with no_new_annotations(copy := model.to_ir()):
        report = run_passes(copy, passes, pool, memo=model._memo)
    return Result(Model(copy, model._label), report)


def pass_names(
    passes: Iterable[str] | None, disable: Iterable[str] | None, stickify: bool, layout: str | None
) -> list[str]:
    if layout is not None:
        check_choice("layout", layout, LAYOUTS)
    names = check_choices("pass", available() if passes is None else passes, BY_NAME)
    added = (*LAYOUT_PASSES * (layout == CHANNELS_LAST), *STICK_PASSES * bool(stickify))
    names += [each.name for each in added if each.name not in names]
    disabled = check_choices("pass", disable or (), BY_NAME)
    return [name for name in names if name not in disabled]


def choose_passes(
    passes: Iterable[str] | None,
    disable: Iterable[str] | None,
    stickify: bool,
    layout: str | None = None,
    options: Options | None = None,
) -> list[Pass]:
    chosen = configured([BY_NAME[name] for name in pass_names(passes, disable, stickify, layout)], options)
    if not any(each in chosen for each in LAYOUT_PASSES):
        return chosen
    if LOWER_TO_STICKS in chosen:
        raise WorkbenchError("Sticks have layouts of their own. Choose either stickify or the channels-last passes.")
    # Going back to standard operators would undo these passes in every round.
    mover = MOVE_TO_ANY_FLAGS if FOLD_INTO_BATCHED_MATMUL in chosen else MOVE_TRANSPOSES
    return [mover if each is MOVE_TRANSPOSES else each for each in chosen if each is not STANDARD_OPERATORS]
