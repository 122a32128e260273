"""The decoder that all bodies share, built from a contract."""
