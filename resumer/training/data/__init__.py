"""Resumes a loader in the middle of a pass, with the same batches and the same randomness.

Start with `progress.py`, which saves and restores a rank's place in its data. Each pass has a `Source` (`base.py`),
and `choose.py` picks the kind that fits the loader: `indexed.py` for map-style data, `streamed.py` for data that can
only be iterated, and `native.py` under `reseed=False`, with `seeking/` and `own_position.py`. `taken.py` is for data
that is taken with `next()`. The order of the draws here decides the bits of stored runs.
"""
