"""One file for each kernel: its tiling, the form of its constants, and its loops. Private."""

__all__: list[str] = []
