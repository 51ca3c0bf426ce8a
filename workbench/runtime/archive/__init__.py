"""The file of a saved function."""
