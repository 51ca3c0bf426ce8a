"""A workbench for ML-compiler research. What is not listed in an `__all__` is private."""

from workbench import kernels, measure, passes, plots, runtime, sparse, widgets, zoo
from workbench._errors import WorkbenchError
from workbench._load import load
from workbench.compress._prune import prune
from workbench.compress.distil._retrain import retrain
from workbench.compress.quantize._quantize import quantize
from workbench.compress.search._accelerate import accelerate
from workbench.compress.search._budget import prune_within
from workbench.constants._constant import Constant, lazy
from workbench.constants._stickified import stickify, unstickify
from workbench.graph._model import Model
from workbench.graph.io._save import save
from workbench.measure._diff import diff
from workbench.passes._pipeline import optimize
from workbench.runtime._compile import compile, compile_without_constants
from workbench.widgets._opening import explore

__all__ = [
    "Constant",
    "Model",
    "WorkbenchError",
    "accelerate",
    "compile",
    "compile_without_constants",
    "diff",
    "explore",
    "kernels",
    "lazy",
    "load",
    "measure",
    "optimize",
    "passes",
    "plots",
    "prune",
    "prune_within",
    "quantize",
    "retrain",
    "runtime",
    "save",
    "sparse",
    "stickify",
    "unstickify",
    "widgets",
    "zoo",
]
