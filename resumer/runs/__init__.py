"""The run directory: paths, lock, records, and the state derived from them."""
