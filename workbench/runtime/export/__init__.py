"""A compiled function as a library for C: an object file, a header and a file of weights."""
