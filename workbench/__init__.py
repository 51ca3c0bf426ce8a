"""A workbench for ML-compiler research. What is not listed in an `__all__` is private."""

from workbench import measure, passes, plots, widgets, zoo
from workbench._errors import WorkbenchError
from workbench._load import load
from workbench.backends._compile import compile
from workbench.compress._prune import prune
from workbench.constants._constant import Constant, lazy
from workbench.constants._stickified import stickify, unstickify
from workbench.graph._model import Model
from workbench.graph._save import save
from workbench.passes._pipeline import optimize

__all__ = [
    "Constant",
    "Model",
    "WorkbenchError",
    "compile",
    "lazy",
    "load",
    "measure",
    "optimize",
    "passes",
    "plots",
    "prune",
    "save",
    "stickify",
    "unstickify",
    "widgets",
    "zoo",
]
