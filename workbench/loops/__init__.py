"""The loop IR that kernels are written in: building it, printing it and counting it. It knows no operator. Private."""

__all__: list[str] = []
