"""Implement `port: true`: find the training loops in a script, and write the edit that hands them to resumer.

Start with `edit.py`. It asks `loops.py` which loops are the training's. Nothing here runs the script or changes a
file. `resumer/ported.py` has what the edit calls.
"""
