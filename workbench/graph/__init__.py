"""Models: loading, saving, shapes. Private."""

__all__: list[str] = []
