"""From a graph to a Program of fused groups. It knows no machine. Private."""

__all__: list[str] = []
