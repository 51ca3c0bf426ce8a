"""ONNX's operators, as steps of a fusion. Kernels check nothing, so each checks the shapes that it relies on."""

__all__: list[str] = []
