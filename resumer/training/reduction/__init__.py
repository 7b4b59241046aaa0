"""Sums gradients in a fixed order, so that the bits do not depend on the backend or on how the ranks are placed.

Start with `tree_sum.py`, which has the order, and sums over logical ranks with the same result on any number of
processes. `ordered.py` is the DDP hook of `reduction: ordered`.
"""
