"""A file for each pass, and beside them what only they use."""
