"""Data position: go on in the middle of a pass, with the same batches and the same randomness."""
