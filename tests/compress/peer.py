"""The peers' own quantisers."""

import functools
import logging
import subprocess
import sys

import numpy as np
import onnx


def quantised_by_the_peer(source, form, calibration, all_operators=False):
    """As its manual advises for x86-64: unsigned activations and signed weights, here with a scale for each channel."""
    from onnxruntime import quantization as q

    class Reader(q.CalibrationDataReader):
        get_next = staticmethod(functools.partial(next, iter(calibration), None))

    path = source.with_name(f"{form}.onnx")
    options = {"per_channel": True, "weight_type": q.QuantType.QInt8}
    options["op_types_to_quantize"] = None if all_operators else ["MatMul", "Gemm"]
    logging.disable(logging.WARNING)
    try:
        if form == "dynamic":
            q.quantize_dynamic(source, path, **options)
        else:
            q.quantize_static(source, path, Reader(), activation_type=q.QuantType.QUInt8, **options)
    finally:
        logging.disable(logging.NOTSET)
    return path


def quantised_by_nncf(source, calibration):
    """As ONNX, in a process in which it cannot report over the network."""
    script = """if True:
        import sys
        sys.modules.update(dict.fromkeys(("openvino_telemetry", "openvino", "torch")))
        import nncf, numpy, onnx
        samples = nncf.Dataset([{"x": x} for x in numpy.load("samples.npy")])
        onnx.save(nncf.quantize(onnx.load(sys.argv[1]), samples), "nncf.onnx")"""
    np.save(source.with_name("samples.npy"), [feeds["x"] for feeds in calibration])
    subprocess.run([sys.executable, "-c", script, source], cwd=source.parent, check=True, capture_output=True)
    return onnx.load(source.with_name("nncf.onnx"))
