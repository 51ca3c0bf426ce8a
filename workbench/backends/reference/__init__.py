"""What needs no code made: the interpreter, and the fallback to ONNX Runtime. Private."""

__all__: list[str] = []
