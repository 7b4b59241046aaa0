"""Sums gradients in a fixed order, so that the bits do not depend on the backend or on how the ranks are placed.

`ordered.py` is the DDP hook of `reduction: ordered`. `tree_sum.py` sums over logical ranks, with the same result on
any number of processes. Neither uses the other, so start with the one that you need.
"""
