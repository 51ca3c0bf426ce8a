"""Models and data by name. `wb.load` takes the models' names."""

from workbench._dataset import Dataset
from workbench.zoo._datasets import dataset
from workbench.zoo._decoders import gpt2, mistral
from workbench.zoo._models import models, preprocessing
from workbench.zoo._pictures import pictures
from workbench.zoo._scene import scene
from workbench.zoo._texts import texts

__all__ = ["Dataset", "dataset", "gpt2", "mistral", "models", "pictures", "preprocessing", "scene", "texts"]
