"""Graph rewrites. `wb.optimize` runs them."""

from workbench.passes._legalise_tiles import legalise_tiles
from workbench.passes._pipeline import available
from workbench.passes._tiles import choose_tile

__all__ = ["available", "choose_tile", "legalise_tiles"]
