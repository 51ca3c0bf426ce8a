"""Turning the matrix products of a float32 model into Q/DQ form."""
