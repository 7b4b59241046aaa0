"""The run directory: its layout, lock and records, and the state derived from them."""
