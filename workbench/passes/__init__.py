"""Graph rewrites. `wb.optimize` runs them."""

from workbench.passes._custom import Edit, define
from workbench.passes._pipeline import available
from workbench.passes.rules._legalise_tiles import legalise_tiles
from workbench.passes.rules._tiles import choose_tile

__all__ = ["Edit", "available", "choose_tile", "define", "legalise_tiles"]
