"""Devices with little memory, and placing models on them."""
