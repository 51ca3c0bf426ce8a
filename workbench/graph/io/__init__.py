"""Loading and saving: files, their side files, and the wire format."""
