"""`prune`, and pruning by magnitude."""

from __future__ import annotations

from collections.abc import Iterable

from onnx_ir import DataType

from workbench._errors import WorkbenchError, check_choice
from workbench._progress import progress
from workbench.compress.prune._patterns import UNSTRUCTURED, Pattern
from workbench.compress.prune._pruning import SCOPES, Pruning, magnitudes, prepared
from workbench.compress.prune._reconstruct import Reconstruction
from workbench.compress.prune._report import PruneReport
from workbench.graph._model import Model, Result, check_model
from workbench.passes._purposes import PRUNING, REFITTING
from workbench.passes._registry import Options
from workbench.runtime._feeds import Feeds


def prune(
    model: Model,
    sparsity: float | None = None,
    *,
    calibration: Iterable[Feeds] | None = None,
    pattern: str = UNSTRUCTURED,
    scope: str | None = None,
    layers: Iterable[str] | None = None,
    rescale_rows: bool | None = None,
    passes: Iterable[str] | None = None,
    disable: Iterable[str] | None = None,
    options: Options | None = None,
) -> Result[PruneReport]:
    """Set weights to zero. Without `calibration` the smallest go and the others stay, so accuracy falls steeply.

    sparsity:     the share of zeros over the pruned layers, from 0 to 1.
    calibration:  unlabelled feeds. The model is then optimised, and each layer refitted to its dense results on them.
    pattern:      "unstructured"; "2x1" or "4x1" for blocks of output channels; "1x4", or "int8", for the runs of four
                  input channels that kernels in integers can skip; or N:M, such as "2:4", which keeps N of each M
                  input channels and needs no `sparsity`.
    scope:        "layer" gives each layer that share, and "size" gives small ones less. "global" ranks the weights of
                  all layers together, and "speed" also leans on large maps, which needs calibration. By default
                  it is "global" with calibration, and without it "size", or "layer" for a model of tokens.
    layers:       node names, or kinds: "pointwise", "depthwise", "convolution", "matmul", "all". By default all
                  convolutions and matrix products with constant weights, except depthwise ones, the first and the last.
    rescale_rows: without calibration, measure each weight against the others of its output channel. A folded batch
                  normalisation scales whole channels, and without this the quiet ones are wiped out. By default it is
                  on, except for "global", where it would erase the differences between layers.
    passes, disable, options: the passes to run first, as for `optimize`. Without calibration the default is none.
    """
    check_model(model)
    shape = Pattern.named(pattern)
    share = shape.share(sparsity)
    if calibration is not None:
        if rescale_rows is not None:
            raise WorkbenchError("rescale_rows is for pruning by magnitude. Leave it out with calibration=.")
        chosen = REFITTING.choose(passes, disable, options)
        return Reconstruction(model, chosen, calibration, layers, "global" if scope is None else scope, shape).prune(
            share
        )
    if scope == "speed":
        raise WorkbenchError("scope='speed' needs calibration=.")
    check_choice("scope", scope := _usual_scope(model) if scope is None else scope, SCOPES)
    pruning = Pruning(*prepared(model, PRUNING.choose(passes, disable, options)), layers, scope, shape)
    return _by_magnitude(pruning, share, rescale_rows)


def _usual_scope(model: Model) -> str:
    """Networks for pictures need their small layers most. Those for text do best with equal shares."""
    reads_tokens = any(value.dtype in (DataType.INT32, DataType.INT64) for value in model._ir.graph.inputs)
    return "layer" if reads_tokens else "size"


def _by_magnitude(pruning: Pruning, share: float, rescale_rows: bool | None) -> Result[PruneReport]:
    rescale = pruning.scope != "global" if rescale_rows is None else rescale_rows
    shares = pruning.shares(share)
    if pruning.scope == "global":
        shares = pruning.pattern.global_shares([magnitudes(each.rows(), rescale) for each in pruning.targets], share)
    for target, own in progress("Pruning", list(zip(pruning.targets, shares, strict=True)), unit=" layers"):
        rows = target.rows()
        rows[pruning.pattern.zeros(magnitudes(rows, rescale), own)] = 0
        pruning.put(target, rows)
    return pruning.result("magnitude")
