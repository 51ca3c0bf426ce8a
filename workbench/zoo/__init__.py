"""Models and data by name. `wb.load` takes the models' names."""

from workbench.zoo._datasets import Dataset, dataset
from workbench.zoo._decoders import gpt2, mistral
from workbench.zoo._models import models

__all__ = ["Dataset", "dataset", "gpt2", "mistral", "models"]
