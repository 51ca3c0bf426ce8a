"""Searching for the fastest model within a budget."""
