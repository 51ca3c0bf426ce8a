"""Sparse arrays and their operators, as both backends see them. `wb.sparse` is the public face."""
