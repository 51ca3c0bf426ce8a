"""Pruning by magnitude and by reconstruction."""
