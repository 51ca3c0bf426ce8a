"""Measurements. Each gives a `Record`: plain data that can be saved, loaded and plotted."""

from workbench.measure._benchmark import benchmark, sweep_sparsity
from workbench.measure._compiling import compare_compiling
from workbench.measure._decoding import decoding
from workbench.measure._density import sweep_density
from workbench.measure._fault import find_fault
from workbench.measure._frontier import frontier
from workbench.measure._grid import sweep_grid
from workbench.measure._layouts import trace_layouts
from workbench.measure._perplexity import perplexity
from workbench.measure._pipelines import compare_pipelines
from workbench.measure._record import Record
from workbench.measure._schedules import compare_schedules
from workbench.measure._simulator import predict_memory
from workbench.measure._sticks import stickification
from workbench.measure._tradeoff import compare_models
from workbench.runtime._examples import example_feeds

__all__ = [
    "Record",
    "benchmark",
    "compare_compiling",
    "compare_models",
    "compare_pipelines",
    "compare_schedules",
    "decoding",
    "example_feeds",
    "find_fault",
    "frontier",
    "perplexity",
    "predict_memory",
    "stickification",
    "sweep_density",
    "sweep_grid",
    "sweep_sparsity",
    "trace_layouts",
]
