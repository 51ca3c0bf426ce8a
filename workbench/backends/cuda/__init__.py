"""A Program on an NVIDIA GPU: integer contractions on tensor cores, in Triton, and the rest in PyTorch. Private."""

__all__: list[str] = []
