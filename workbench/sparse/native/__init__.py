"""Native operators on sparse arrays. They stay exactly within their arrays, and run on the caller's thread."""
