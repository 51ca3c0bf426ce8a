"""From a graph to stages that run. Private."""

__all__: list[str] = []
