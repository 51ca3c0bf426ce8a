"""Turning the matrix products of a model into Q/DQ form."""
