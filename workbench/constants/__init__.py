"""Constants that are read or computed when they are needed. Private."""

__all__: list[str] = []
