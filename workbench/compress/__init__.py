"""Making a model smaller. Private."""

__all__: list[str] = []
