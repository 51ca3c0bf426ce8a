"""Comparisons with peers and with the targets. They take their models and their reference from `tests`."""
