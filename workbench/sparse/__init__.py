"""Sparse arrays and point clouds, their operators, and graphs that take them."""

from workbench.sparse._arrays import BSR, CSR
from workbench.sparse._clouds import Cloud, cloud, voxelize
from workbench.sparse._convert import bsr, csr
from workbench.sparse._convolve import Rulebook, convolve, rulebook
from workbench.sparse._graph import Tensor, dense_placeholder, model, placeholder
from workbench.sparse._operators import add, batch_norm, csrmm, csrmv, dense, flatten, matmul, multiply, relu, transpose
from workbench.sparse._pattern import Pattern, assemble

__all__ = [
    "BSR",
    "CSR",
    "Cloud",
    "Pattern",
    "Rulebook",
    "Tensor",
    "add",
    "assemble",
    "batch_norm",
    "bsr",
    "cloud",
    "convolve",
    "csr",
    "csrmm",
    "csrmv",
    "dense",
    "dense_placeholder",
    "flatten",
    "matmul",
    "model",
    "multiply",
    "placeholder",
    "relu",
    "rulebook",
    "transpose",
    "voxelize",
]
