"""Graph rewrites. `wb.optimize` runs them."""

from workbench.passes._pipeline import available

__all__ = ["available"]
