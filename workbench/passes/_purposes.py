"""How compiling, quantising and pruning take `passes=`, `disable=` and `options=`, and what each cannot do without."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from workbench._errors import WorkbenchError, check_choices
from workbench.passes._driver import Pass
from workbench.passes._pipeline import LAYOUT_PASSES, STICK_PASSES, available
from workbench.passes._registry import BY_NAME, Options, configured
from workbench.passes.fused._expand import EXPAND_FUSED, EXPAND_LAYERS
from workbench.passes.layout._channels_last import STANDARD_OPERATORS
from workbench.passes.layout._fold_transposes import FOLD_INTO_RESHAPE, takes_no_flags
from workbench.passes.layout._move_transposes import MoveTransposes, moving
from workbench.passes.rules._dead_nodes import DEAD_NODES
from workbench.passes.rules._dequantise_weights import DEQUANTISE_WEIGHTS
from workbench.passes.rules._fold_constants import FOLD_WEIGHTS
from workbench.passes.rules._fold_shapes import FOLD_SHAPES
from workbench.passes.rules._join_integers import JOIN_INTEGERS
from workbench.passes.rules._scale_the_queries import SCALE_THE_QUERIES
from workbench.passes.rules._state_sizes import STATE_SIZES
from workbench.passes.rules._weight_to_the_right import WEIGHT_TO_THE_RIGHT

Names = Iterable[str] | None


@dataclass(frozen=True)
class Purpose:
    doing: str
    default: Sequence[str]
    required: Sequence[Pass] = ()
    refused: Mapping[str, str] = field(default_factory=dict)  # with the reason and the way out
    forms: Sequence[Pass] = ()  # which it runs in place of those of the same names

    def choose(self, passes: Names = None, disable: Names = None, options: Options | None = None) -> list[Pass]:
        """As `optimize` does, and then the required ones that are not among them."""
        required = {each.name: each for each in self.required}
        known = BY_NAME | {each.name: each for each in self.forms} | required
        names = check_choices("pass", self.default if passes is None else passes, known)
        for name in (disabled := check_choices("pass", disable or (), known)):
            if name in required:
                raise WorkbenchError(
                    f"{self.doing} requires the pass '{name}', so take it out of disable=. {required[name].required}"
                )
        names = [name for name in names if name not in disabled]
        for name in names:
            if name in required and name in BY_NAME and BY_NAME[name].own:
                raise WorkbenchError(f"{self.doing} has a pass '{name}' of its own. Define yours by another name.")
            if name in self.refused:
                raise WorkbenchError(f"{self.doing} cannot run the pass '{name}'. {self.refused[name]}")
        return configured([known[name] for name in dict.fromkeys([*names, *required])], options)


def _default_less(*names: str) -> list[str]:
    return [name for name in available() if name not in names]


def _refusing(passes: Sequence[Pass], why: str) -> dict[str, str]:
    return {each.name: why for each in passes}


_LAYERS_ARE_STANDARD = replace(STANDARD_OPERATORS, required="Layers are found among standard operators only.")
_LAYERS_ARE_UNFUSED = replace(EXPAND_LAYERS, required="A fused operator hides the layer in it.")
_HIDE_LAYERS = _refusing((*LAYOUT_PASSES, *STICK_PASSES), "It would hide the layers. Give the result to wb.optimize.")

COMPILING = Purpose(
    "Compiling",
    # Sizes are static by then, and the other two need the weights.
    _default_less("simplify-shapes", "recognise-quantise", "collect-garbage"),
    required=[
        replace(DEAD_NODES, required="Each step of a function, and each part for ONNX Runtime, must give a result."),
        replace(STANDARD_OPERATORS, required="Backends read standard operators, and choose layouts themselves."),
        replace(FOLD_SHAPES, required="Kernels take such operands as constants, or work them out from sizes."),
        replace(EXPAND_FUSED, required="Backends have no kernels for them, and fuse the standard ones themselves."),
        replace(JOIN_INTEGERS, required="A Concat between layers in integers would otherwise be stored as floats."),
        replace(DEQUANTISE_WEIGHTS, required="Such a convolution has a kernel only for float weights."),
        replace(WEIGHT_TO_THE_RIGHT, required="Only the right operand of a contraction can be packed, or sparse."),
        replace(SCALE_THE_QUERIES, required="Each call would otherwise make a scaled copy of the whole cache."),
        replace(STATE_SIZES, required="The sizes in the code must be ONNX Runtime's."),
    ],
    refused=_refusing(LAYOUT_PASSES, "Its operators would be made standard again. Use layout='channels_last'.")
    | _refusing(STICK_PASSES, "Compile the model that wb.optimize(model, stickify=True) gives.")
    | {"scrub": "It would read every weight, and code is made without them. Give it to wb.optimize."},
    # A folded weight may be large, and to a kernel every Transpose is a view.
    forms=[FOLD_WEIGHTS, moving(MoveTransposes(takes_no_flags)), FOLD_INTO_RESHAPE],
)
# `fold-transposes` would make Gemms of MatMuls.
QUANTISING = Purpose(
    "Quantising", _default_less("fold-transposes"), [_LAYERS_ARE_STANDARD, _LAYERS_ARE_UNFUSED], _HIDE_LAYERS
)
REFITTING = Purpose("Refitting", _default_less(), [_LAYERS_ARE_STANDARD], _HIDE_LAYERS)
PRUNING = Purpose("Pruning", [], refused=_HIDE_LAYERS)  # by magnitude
