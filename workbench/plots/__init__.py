"""Data in, matplotlib Figure out, all in one style."""

from workbench.plots._changes import configurations, graph_changes
from workbench.plots._constants import chain, stick_layout
from workbench.plots._decoding import decoding
from workbench.plots._figure import narrow
from workbench.plots._gpu import gpu
from workbench.plots._layouts import layout_graph, transposes
from workbench.plots._memory import compile_time, memory_over_time, peak_against_size, peak_memory
from workbench.plots._memory_order import memory_order
from workbench.plots._patterns import sparsity_patterns
from workbench.plots._pruning import sensitivity
from workbench.plots._quantisation import fusion, quantisation_error, side_by_side, tiles
from workbench.plots._roofline import roofline
from workbench.plots._runtime import compiling, devices, memory_plan
from workbench.plots._schedules import schedules
from workbench.plots._sparse import clouds, density, sparse_format
from workbench.plots._speed import latency, layers, sweep
from workbench.plots._tradeoff import frontier, tradeoff

__all__ = [
    "chain",
    "clouds",
    "compile_time",
    "compiling",
    "configurations",
    "decoding",
    "density",
    "devices",
    "frontier",
    "fusion",
    "gpu",
    "graph_changes",
    "latency",
    "layers",
    "layout_graph",
    "memory_order",
    "memory_over_time",
    "memory_plan",
    "narrow",
    "peak_against_size",
    "peak_memory",
    "quantisation_error",
    "roofline",
    "schedules",
    "sensitivity",
    "side_by_side",
    "sparse_format",
    "sparsity_patterns",
    "stick_layout",
    "sweep",
    "tiles",
    "tradeoff",
    "transposes",
]
