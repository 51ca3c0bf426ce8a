"""Fused operators, written out in standard ones."""
