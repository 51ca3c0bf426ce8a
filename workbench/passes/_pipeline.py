"""The passes by name, and `optimize`."""

from __future__ import annotations

from collections.abc import Iterable

from workbench._errors import WorkbenchError, check_choice, check_choices
from workbench.constants._pool import PIPELINES, Pool
from workbench.graph._model import Model, Result, check_model
from workbench.graph._permutations import CHANNELS_LAST, LAYOUTS
from workbench.graph._shapes import no_new_annotations
from workbench.passes._driver import Pass, run_passes
from workbench.passes._registry import BY_NAME, Options, checked_options
from workbench.passes._report import OptimizeReport
from workbench.passes.layout._channel_axes import put_channels_last
from workbench.passes.layout._channels_last import CHANNELS_LAST_OPERATORS, STANDARD_OPERATORS
from workbench.passes.layout._dim_order import CONTIGUOUS_INSIDE, COPIES_TO_PERMUTES, SKIP_DIM_ORDER
from workbench.passes.layout._fold_transposes import (
    FOLD_INTO_BATCHED_MATMUL,
    FOLD_INTO_RESHAPE,
    FOLD_TRANSPOSES,
    takes_no_flags,
)
from workbench.passes.layout._merge_transposes import MERGE_TRANSPOSES
from workbench.passes.layout._move_transposes import MOVE_TO_ANY_FLAGS, MOVE_TRANSPOSES, IsView, MoveTransposes, moving
from workbench.passes.rules._common_subexpressions import COMMON_SUBEXPRESSIONS
from workbench.passes.rules._dead_nodes import DEAD_NODES
from workbench.passes.rules._dequantise_weights import DEQUANTISE_WEIGHTS
from workbench.passes.rules._fold_batch_norm import FOLD_BATCH_NORM
from workbench.passes.rules._fold_bias import FOLD_BIAS
from workbench.passes.rules._fold_constants import FOLD_CONSTANTS, FOLD_WEIGHTS
from workbench.passes.rules._fold_gemm_scales import FOLD_GEMM_SCALES
from workbench.passes.rules._fold_pad import FOLD_PAD
from workbench.passes.rules._fold_scale import FOLD_SCALE
from workbench.passes.rules._fold_sticks import FOLD_STICKS
from workbench.passes.rules._gemm_as_layer import GEMM_AS_LAYER
from workbench.passes.rules._identities import IDENTITIES
from workbench.passes.rules._inline_branches import INLINE_BRANCHES
from workbench.passes.rules._legalise_tiles import LEGALISE_TILES
from workbench.passes.rules._lower_to_sticks import CANCEL_STICKS, LOWER_TO_STICKS
from workbench.passes.rules._pool import COLLECT_GARBAGE, SCRUB
from workbench.passes.rules._recognise_quantise import RECOGNISE_QUANTISE
from workbench.passes.rules._simplify_shapes import SIMPLIFY_SHAPES
from workbench.passes.rules._state_sizes import STATE_SIZES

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
_CHANNELS_LAST = (CONTIGUOUS_INSIDE, COPIES_TO_PERMUTES, CHANNELS_LAST_OPERATORS, FOLD_INTO_BATCHED_MATMUL)
_STICKIFY = (LOWER_TO_STICKS, CANCEL_STICKS, FOLD_STICKS)
BY_NAME.update(
    {each.name: each for each in (*_DEFAULT, *_CHANNELS_LAST, SKIP_DIM_ORDER, LEGALISE_TILES, *_STICKIFY, SCRUB)}
)

# The kernels take no flags. With the weights elided there is no garbage to speak of, so its pass makes way.
_FOR_COMPILING = {
    FOLD_CONSTANTS: FOLD_WEIGHTS,
    MOVE_TRANSPOSES: moving(MoveTransposes(takes_no_flags)),
    FOLD_TRANSPOSES: FOLD_INTO_RESHAPE,
    RECOGNISE_QUANTISE: DEQUANTISE_WEIGHTS,  # it would need the bounds' values, and the kernels fuse the chain anyway
    COLLECT_GARBAGE: FOLD_GEMM_SCALES,
}
COMPILE_PASSES = tuple(
    _FOR_COMPILING.get(each, each) for each in (*_DEFAULT, GEMM_AS_LAYER, STATE_SIZES) if each is not SIMPLIFY_SHAPES
)


def passes_toward(is_view: IsView) -> list[Pass]:
    """To move the Transposes that are left to where a backend need not execute them. Any sooner, they would stay
    between a layer and its Pad or its bias, and keep those from folding."""
    return [moving(MoveTransposes(takes_no_flags, is_view)), FOLD_WEIGHTS, FOLD_INTO_RESHAPE, IDENTITIES]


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
    copy, chosen = model.to_ir(), choose_passes(passes, disable, stickify, layout, options)
    if channels_last_inputs is not False and channels_last_inputs is not None:
        put_channels_last(copy, channels_last_inputs)
    with no_new_annotations(copy):
        report = run_passes(copy, chosen, Pool(constants))
    return Result(Model(copy, model._label), report)


def pass_names(
    passes: Iterable[str] | None, disable: Iterable[str] | None, stickify: bool, layout: str | None
) -> list[str]:
    if layout is not None:
        check_choice("layout", layout, LAYOUTS)
    names = check_choices("pass", available() if passes is None else passes, BY_NAME)
    added = (*_CHANNELS_LAST * (layout == CHANNELS_LAST), *_STICKIFY * bool(stickify))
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
    given, chosen = checked_options(options), [BY_NAME[name] for name in pass_names(passes, disable, stickify, layout)]
    chosen = [x.configure(**{**x.options, **given[x.name]}) if x.configure and x.name in given else x for x in chosen]
    if not any(each in chosen for each in _CHANNELS_LAST):
        return chosen
    if LOWER_TO_STICKS in chosen:
        raise WorkbenchError("Sticks have layouts of their own. Choose either stickify or the channels-last passes.")
    # Going back to standard operators would undo these passes in every round.
    mover = MOVE_TO_ANY_FLAGS if FOLD_INTO_BATCHED_MATMUL in chosen else MOVE_TRANSPOSES
    return [mover if each is MOVE_TRANSPOSES else each for each in chosen if each is not STANDARD_OPERATORS]
