"""Measurements. Each gives a `Record`: plain data that can be saved, loaded and plotted."""

from workbench.measure._benchmark import benchmark, sweep_sparsity
from workbench.measure._inputs import example_feeds
from workbench.measure._record import Record

__all__ = ["Record", "benchmark", "example_feeds", "sweep_sparsity"]
