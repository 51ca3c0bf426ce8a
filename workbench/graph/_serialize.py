"""From onnx-ir to protobuf, with errors that say what went wrong."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from workbench._errors import WorkbenchError


def serialize(model: ir.Model) -> onnx.ModelProto:
    try:
        proto = ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        # onnx-ir wraps what a lazy tensor raises, once for each level of the model.
        if isinstance(cause := root_cause(error), WorkbenchError):
            raise cause from None
        raise
    # onnx-ir repeats each initializer's type and shape.
    weights, infos = {tensor.name for tensor in proto.graph.initializer}, proto.graph.value_info
    kept = [info for info in infos if info.name not in weights or info.doc_string or info.metadata_props]
    del infos[:]
    infos.extend(kept)
    for opset in proto.opset_import:
        if not opset.domain:  # it is the default
            opset.ClearField("domain")
    return proto


def root_cause(error: BaseException) -> BaseException:
    while isinstance(error, ir.serde.SerdeError) and error.__cause__:
        error = error.__cause__
    return error
