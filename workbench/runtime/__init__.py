"""What runs a compiled model, whichever backend built it. Private."""

__all__: list[str] = []
