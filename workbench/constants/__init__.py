"""Constants that are read or computed when they are needed. Its public names are in `workbench`."""

__all__: list[str] = []
