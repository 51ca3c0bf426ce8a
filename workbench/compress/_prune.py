"""`prune`."""

from __future__ import annotations

from collections.abc import Iterable

from onnx_ir import DataType

from workbench._errors import WorkbenchError, check_choice, check_positive
from workbench.compress._samples import Samples
from workbench.compress.prune._channels import Channels
from workbench.compress.prune._patterns import CHANNELS, UNSTRUCTURED, Pattern
from workbench.compress.prune._pruning import SCOPES, Pruning, by_magnitude, prepared
from workbench.compress.prune._reconstruct import Reconstruction
from workbench.compress.prune._report import PruneReport
from workbench.compress.search._trims import faster_by
from workbench.graph._model import Model, Result, check_model
from workbench.passes._purposes import PRUNING, REFITTING
from workbench.passes._registry import Options
from workbench.runtime._feeds import Feeds


def prune(
    model: Model,
    sparsity: float | None = None,
    *,
    speedup: float | None = None,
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

    sparsity:     the share of zeros over the pruned layers, from 0 to 1. For channels, of their weights that go.
    speedup:      in place of that, such as 1.3. Each layer is timed here on one thread, and the shares are those that
                  harm least. It needs calibration. With "int8", the times are those of the quantised model.
    calibration:  unlabelled feeds. The model is then optimised, and each layer refitted to its dense results on them.
    pattern:      "unstructured"; "2x1" or "4x1" for blocks of output channels; "1x4", or "int8", for the runs of four
                  input channels that kernels in integers can skip; N:M, such as "2:4", which keeps N of each M
                  input channels and needs no `sparsity`; or "channels", which takes whole channels and heads out.
    scope:        "layer" gives each layer that share, and "size" gives small ones less. "global" ranks the weights of
                  all layers together, and "speed" also leans on large maps, which needs calibration. By default
                  it is "global" with calibration, and without it "size", or "layer" for a model of tokens.
    layers:       node names, or kinds: "pointwise", "depthwise", "convolution", "matmul", "all". By default all
                  convolutions and matrix products with constant weights, except depthwise ones, the first and the last.
                  For channels, they are the layers whose outputs may go, and by default all.
    rescale_rows: without calibration, measure each weight against the others of its output channel. A folded batch
                  normalisation scales whole channels, and without this the quiet ones are wiped out. By default it is
                  on, except for "global", where it would erase the differences between layers.
    passes, disable, options: the passes to run first, as for `optimize`. Without calibration the default is none.
    """
    check_model(model)
    shape = Pattern.named(pattern)
    if rescale_rows is not None and (calibration is not None or shape.name == CHANNELS):
        raise WorkbenchError("rescale_rows is for zeros by magnitude. Leave it out with calibration=, or for channels.")
    if calibration is None and (scope == "speed" or speedup is not None):
        raise WorkbenchError(f"{'speedup=' if speedup is not None else 'scope=' + repr(scope)} needs calibration=.")
    is_plain = calibration is None and shape.name != CHANNELS
    chosen = (PRUNING if is_plain else REFITTING).choose(passes, disable, options)
    if calibration is not None and speedup is not None:
        if sparsity is not None or scope is not None or shape.among:
            raise WorkbenchError("speedup= chooses the shares, so it takes no sparsity, scope or N:M pattern.")
        return faster_by(check_positive("speedup", speedup), *prepared(model, chosen), calibration, layers, shape)
    share, usual = shape.share(sparsity), _usual_scope(model) if calibration is None else "global"
    check_choice("scope", scope := usual if scope is None else scope, (*SCOPES, "speed"))
    if shape.name == CHANNELS:
        model, ran = prepared(model, chosen)
        channels = Channels(model, ran, None if calibration is None else Samples(model._ir, calibration), layers)
        return channels.result(channels.settings_for(share, scope), scope)
    if calibration is not None:
        return Reconstruction(*prepared(model, chosen), calibration, layers, scope, shape).prune(share)
    pruning = Pruning(*prepared(model, chosen), layers, scope, shape)
    by_magnitude(pruning, share, scope != "global" if rescale_rows is None else rescale_rows)
    return pruning.result("magnitude")


def _usual_scope(model: Model) -> str:
    """Networks for pictures need their small layers most. Those for text do best with equal shares."""
    reads_tokens = any(value.dtype in (DataType.INT32, DataType.INT64) for value in model._ir.graph.inputs)
    return "layer" if reads_tokens else "size"
