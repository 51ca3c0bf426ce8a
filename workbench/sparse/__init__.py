"""Weights held in scipy.sparse. Private."""

__all__: list[str] = []
