"""Vector code for the host, generated with llvmlite. Private."""

__all__: list[str] = []
