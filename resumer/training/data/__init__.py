"""Resumes a loader in the middle of a pass, with the same batches and the same randomness.

Start with `progress.py`, which saves and restores a rank's place in its data, and picks a `Source` (`base.py`) for
each pass. With `reseed=True` that is `indexed.py` for map-style data, and `iterated.py` for any other. With
`reseed=False` it is `native.py`, which uses `seeking.py` or `own_position.py` where it can. `taken.py` is for data
that is taken with `next()`. The order of the draws here decides the bits of stored runs.
"""
