"""ONNX Runtime's own quantiser."""

import functools
import logging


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
