"""Data in, matplotlib Figure out, all in one style."""

from workbench.plots._patterns import sparsity_patterns
from workbench.plots._speed import latency, layers, sweep

__all__ = ["latency", "layers", "sparsity_patterns", "sweep"]
