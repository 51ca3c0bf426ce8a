"""A workbench for ML-compiler research. What is not listed in an `__all__` is private."""

from workbench import measure, passes, plots, widgets, zoo
from workbench._errors import WorkbenchError
from workbench._load import load
from workbench.backends._compile import compile
from workbench.compress._prune import prune
from workbench.graph._model import Model
from workbench.graph._save import save
from workbench.passes._pipeline import optimize

__all__ = [
    "Model",
    "WorkbenchError",
    "compile",
    "load",
    "measure",
    "optimize",
    "passes",
    "plots",
    "prune",
    "save",
    "widgets",
    "zoo",
]
