"""The script in which a peer quantises `float.onnx` on `feeds.pickle`, in the current folder.

It has a process and a temporary folder to itself: NNCF reports over the network from the moment that it is imported,
ONNX Runtime's shape inference may leave files where it runs, and both print.
"""

from __future__ import annotations

import functools
import os
import pickle
import sys
import threading
from pathlib import Path
from typing import Any


def _onnxruntime(samples: list[Any], is_transformer: bool) -> None:
    """As its manual advises for x86-64, and for each kind of model."""
    from onnxruntime import quantization as q

    class Reader(q.CalibrationDataReader):
        get_next = staticmethod(functools.partial(next, iter(samples), None))

    try:
        q.quant_pre_process("float.onnx", "prepared.onnx")
    except Exception:  # symbolic inference needs SymPy and gives up on some graphs. ONNX's own inference still runs
        q.quant_pre_process("float.onnx", "prepared.onnx", skip_symbolic_shape=True)
    if is_transformer:
        q.quantize_dynamic("prepared.onnx", "int8.onnx", ["MatMul", "Gemm"], per_channel=True)
        return
    options = {"quant_format": q.QuantFormat.QDQ, "per_channel": True, "activation_type": q.QuantType.QUInt8}
    q.quantize_static("prepared.onnx", "int8.onnx", Reader(), **options)


def _openvino(samples: list[Any], is_transformer: bool) -> None:
    import nncf
    import openvino

    kind = nncf.ModelType.TRANSFORMER if is_transformer else None
    model = nncf.quantize(openvino.Core().read_model("float.onnx"), nncf.Dataset(samples), model_type=kind)
    openvino.save_model(model, "int8.xml", compress_to_fp16=False)


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the other end is closed
    os._exit(1)


def _main(peer: str, kind: str) -> None:
    # Both packages do without the reporter and the converter that calls it. PyTorch would only be slow to import.
    sys.modules.update(dict.fromkeys(("openvino_telemetry", "openvino.tools.ovc", "torch")))  # type: ignore[arg-type]
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        samples = pickle.loads(Path("feeds.pickle").read_bytes())
        {"onnxruntime": _onnxruntime, "openvino": _openvino}[peer](samples, kind == "transformer")
    except Exception as error:
        Path("error.txt").write_text(f"{type(error).__name__}: {error}", "utf-8", "replace")
        sys.exit(1)


if __name__ == "__main__":
    _main(*sys.argv[1:])
